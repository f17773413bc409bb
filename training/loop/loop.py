"""The training path that every recipe shares: steps, epochs, snapshots and stopping."""

import contextlib
import dataclasses
import functools
import math
import os
import shlex
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import rich.progress

from training.cluster import capacity
from training.errors import Interrupted, UserError, WriteError
from training.loop import snapshot
from training.loop.history import History
from training.output import console, describe
from training.recipes.common.trainer import Trainer
from training.run import Config, Run, replacing
from training.settings import Classifier


class Loop:
    """Takes a run from its snapshot, or from the start, to its last step. The chief holds the folder's lock.

    Only the chief writes to it. Signals and clocks differ between processes, so they are exchanged before any decision.
    """

    def __init__(self, trainer: Trainer, run: Run) -> None:
        self._trainer, self._settings, self._run, self._cluster = trainer, trainer.settings, run, trainer.cluster
        self._progress = snapshot.Progress(**self._cluster.from_chief(self._open))
        self._cluster.broadcast(trainer.variables)
        self._total_steps = self._settings.epochs * trainer.steps_per_epoch
        self._last_step = min(self._total_steps, self._settings.max_steps or self._total_steps)
        self._saved_at = time.monotonic()
        self._resume = f"zoo train {self._settings.recipe} --out {shlex.quote(str(run.folder))} --resume"

    def _open(self) -> dict[str, Any]:
        run, trainer = self._run, self._trainer
        progress = snapshot.restore(run, trainer.variables) if run.has_snapshot() else snapshot.Progress()
        self._history = History(run, progress.step, self._settings.tensorboard)
        run.write_config(Config(self._settings, trainer.resolved, trainer.examples))
        for name, content in trainer.files.items():
            with replacing(run.folder / name) as path:
                path.write_text(content, encoding="utf-8")
        if progress.step and isinstance(self._settings, Classifier):
            snapshot.keep_best(run, trainer.model.save, progress)
        return dataclasses.asdict(progress)

    def train(self) -> dict[str, float]:
        """Train, and return the last row of metrics."""
        progress = self._progress
        if progress.step:
            console.print(f"Resuming after step {progress.step} of {self._total_steps}.")
        try:
            with capacity.explaining_memory(self._trainer.smaller_step):
                if self._goes_on:
                    self._take_steps()
                else:
                    # Lowering --max-steps leaves the last row missing, and a crash can leave the other files stale.
                    if not progress.epochs or progress.epochs[-1]["step"] != progress.step:
                        self._evaluate()
                    self._save()
        except FloatingPointError as error:
            wider = " or with --precision bfloat16" if self._settings.precision == "float16" else ""
            raise UserError(
                f"Training diverged at step {progress.step}: {error}. "
                f"Start a new run with a lower --learning-rate{wider}."
            ) from error
        except WriteError as error:
            raise WriteError(f"{error} No snapshot is lost. Mend that, and go on with: {self._resume}") from error
        if progress.step < self._total_steps and self._is_out_of_patience:
            console.print(f"Stopped early after epoch {self._epoch}: the validation loss no longer falls (--patience).")
        elif progress.step < self._total_steps:
            console.print(f"Stopped at step {progress.step} of {self._total_steps}. Resume with a larger --max-steps.")
        if best := progress.best:
            console.print(f"best.keras holds epoch {best['epoch']}, whose validation loss is {best['val_loss']:.4g}.")
        return progress.epochs[-1]

    def _take_steps(self) -> None:
        progress = self._progress
        with _deferred_signals() as signals, _progress_bar() as bar:
            task = bar.add_task("", total=self._last_step, completed=progress.step)
            while self._goes_on:
                loss = self._step()
                bar.update(task, completed=progress.step, description=f"epoch {self._epoch}, loss {loss:.3f}")
                ended = progress.step % self._trainer.steps_per_epoch == 0 or progress.step == self._last_step
                if ended:
                    self._evaluate()
                is_due = time.monotonic() - self._saved_at >= 60 * self._settings.snapshot_minutes
                # The signals are read only here, so one that arrives during the save below stops the next step.
                each = self._cluster.gather((signals[0] if signals else 0, is_due))
                stopping, is_due = map(max, zip(*each, strict=True))
                if ended or stopping or is_due:
                    self._save()
                if stopping:
                    raise Interrupted(f"Saved step {progress.step}. Go on with: {self._resume}", stopping)

    @property
    def _goes_on(self) -> bool:
        return self._progress.step < self._last_step and not self._is_out_of_patience

    @property
    def _is_out_of_patience(self) -> bool:
        if not (isinstance(self._settings, Classifier) and self._settings.patience and self._progress.best):
            return False
        since = self._progress.step - self._progress.best["step"]
        return since >= self._settings.patience * self._trainer.steps_per_epoch

    @property
    def _epoch(self) -> int:
        """The epoch of the step last taken, from 1."""
        return math.ceil(self._progress.step / self._trainer.steps_per_epoch)

    def _step(self) -> float:
        progress, started = self._progress, time.monotonic()
        each = self._cluster.gather(self._trainer.train_step(progress.step))
        metrics = {name: sum(own[name] for own in each) / len(each) for name in each[0]}
        totals = progress.totals if progress.step % self._trainer.steps_per_epoch else {}
        progress.totals = {name: totals.get(name, 0.0) + value for name, value in metrics.items()}
        progress.step += 1
        progress.seconds += time.monotonic() - started
        if self._cluster.is_chief:
            self._history.add_step({"step": progress.step, **metrics})
        if not math.isfinite(metrics["loss"]):
            raise FloatingPointError(f"the loss is {metrics['loss']}")
        return metrics["loss"]

    def _evaluate(self) -> None:
        """Write the current epoch's row. If --max-steps once cut this epoch short, that row is replaced."""
        progress, epoch = self._progress, self._epoch
        steps = progress.step - (epoch - 1) * self._trainer.steps_per_epoch
        metrics = {name: total / steps for name, total in progress.totals.items()} | self._trainer.evaluate()
        row = {"epoch": epoch, "step": progress.step, **metrics, "seconds": round(progress.seconds, 1)}
        progress.epochs[epoch - 1 :] = [row]
        # A part of an epoch does not count, or a run that was stopped would choose otherwise than one that was not.
        counts = "val_loss" in row and steps == self._trainer.steps_per_epoch
        if counts and row["val_loss"] < (progress.best["val_loss"] if progress.best else math.inf):
            progress.best = row
        console.print(f"Epoch {epoch}/{self._settings.epochs}: {describe(metrics)}")

    def _save(self) -> None:
        snapshot.require_agreement(self._trainer.variables, self._cluster)
        self._cluster.from_chief(self._write)
        self._saved_at = time.monotonic()

    def _write(self) -> None:
        # The snapshot goes first, because the other files can be made again from it.
        snapshot.save(self._run, self._trainer.variables, self._progress)
        with replacing(self._run.model_path) as path:
            self._trainer.model.save(path)
        if isinstance(self._settings, Classifier):
            snapshot.keep_best(self._run, functools.partial(shutil.copyfile, self._run.model_path), self._progress)
        if self._progress.epochs:
            self._history.write_epochs(self._progress.epochs)
        if (picture := self._trainer.samples()) is not None:
            self._history.add_samples(self._progress.step, picture)


def _progress_bar() -> rich.progress.Progress:
    return rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,  # a step at a large batch can outlast the default
        disable=console.quiet or not console.is_terminal,
    )


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in a list, so that training stops between steps. A second Ctrl-C stops at once."""
    received: list[int] = []

    def defer(number: int, _frame: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        os.write(2, b"\nStopping after this step.\n")  # print is not safe to re-enter

    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread else ():
            stack.callback(signal.signal, number, signal.signal(number, defer))
        yield received
