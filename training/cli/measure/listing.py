"""`zoo list`."""

import textwrap

import zoo
from training import models
from training.cli.commands import List
from training.output import print_json


def run(flags: List) -> None:
    names = {"zoo": zoo.list_models(), "keras.applications": sorted(models.applications())}
    if flags.json:
        print_json(names)
        return
    print("\n".join(names["zoo"]))
    print("\nAlso a .keras file, or one of keras.applications:")
    print(textwrap.fill(", ".join(names["keras.applications"]), 100, initial_indent="  ", subsequent_indent="  "))
