"""`zoo list`."""

import textwrap

import zoo
from training import models
from training.output import print_json


def run(as_json: bool) -> None:
    names = {"zoo": zoo.list_models(), "keras.applications": sorted(models.applications())}
    if as_json:
        print_json(names)
        return
    print("\n".join(names["zoo"]))
    print("\nAlso a .keras file, or one of keras.applications:")
    print(textwrap.fill(", ".join(names["keras.applications"]), 100, initial_indent="  ", subsequent_indent="  "))
