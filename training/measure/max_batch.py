"""`zoo max-batch`."""

import dataclasses

import zoo
from training import runtime
from training.errors import UserError
from training.measure import subject
from training.measure.commands import MaxBatch
from training.output import console, print_json
from zoo.memory.batch_size import TooMuchMemoryError


def run(flags: MaxBatch) -> None:
    memory = subject.memory_of(flags)
    with subject.explained():
        model, shape = subject.model_and_shape(flags, compiled=True, checkpoint=flags.checkpoint)
        try:
            report = zoo.max_batch_size(
                model,
                memory,
                input_shape=shape,
                optimizer=flags.optimizer,
                xla=runtime.uses_xla(flags.xla),
                confirm=flags.confirm,
                log=console.print,
            )
        except TooMuchMemoryError as error:
            raise UserError(f"{error.fact} Add --no-confirm for a prediction.") from error
    if flags.json:
        print_json({**dataclasses.asdict(report), "checkpoint": flags.checkpoint})
    if not report.batch_size:
        raise UserError(str(report))
    if not flags.json:
        print(f"{report}\n  checkpoint {flags.checkpoint}")
