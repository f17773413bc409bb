"""Fine-tuning BERT to classify sentences, or pairs of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import zoo
from training import models
from training.cluster import ALONE, Cluster
from training.data.text import buckets, sentences
from training.errors import UserError, explained
from training.flags import SplitChoice
from training.output import console
from training.recipes.common import classifier, example_lists, held_out, runtime, study, trainer
from training.recipes.common.schedule import CosineSchedule, adam_scale
from training.recipes.common.scores import Report
from training.run import Run
from training.settings import Text
from zoo.pretrained import wordpiece

WEIGHTS = {
    "bert": "google-bert/bert-base-uncased",
    "bert_tiny": "google/bert_uncased_L-2_H-128_A-2",
    "bert_base": "google-bert/bert-base-uncased",
    "bert_large": "google-bert/bert-large-uncased",
}
BASE_RATE, BASE_WIDTH, BASE_BATCH_SIZE = 3e-5, 768, 32  # a narrower model needs a higher rate

_MAX_TEST_BATCH = 32  # the loaded model has no tiles, so a training batch might not fit


class Trainer(trainer.Trainer):
    smaller_step = "Try --checkpoint memory, or start a run with a smaller --batch-size or --length."

    def __init__(self, settings: Text, resolved: dict[str, Any] | None, cluster: Cluster = ALONE) -> None:
        if settings.model not in WEIGHTS:
            raise UserError(f"--model must be one of {', '.join(WEIGHTS)} for text, not {settings.model!r}.")
        found = sentences.load(settings.data, study.reading(settings, resolved))
        weights, names = settings.weights or WEIGHTS[settings.model], sentences.class_names(found)
        own = study.begin(found, names, settings, resolved, sentences.digest, "examples")
        data, self.validates = own.data, bool(own.data.validation)

        keras.utils.set_random_seed(settings.seed)
        options = {"weights": weights, "classes": len(names), **settings.model_options()}
        plain = models.create_model(settings.model, settings.precision, **options)
        is_paired = len(data.train[0].texts) == 2
        tokenizer = _tokenizer(weights, settings.length, plain, is_paired)
        encodings = [_encoded(tokenizer, [each.texts for each in part]) for part in (data.train, data.held_out)]
        lengths = buckets.lengths_for(max(len(each) for part in encodings for each in part), tokenizer.max_length)
        adamw = runtime.adamw(settings.precision, global_clipnorm=1.0, epsilon=1e-6)  # as BERT was trained
        spec = classifier.step_spec(
            classifier.class_weights(settings.class_weights, [example.label for example in data.train], names),
            input_shape=(lengths[-1],),
            optimizer=adamw,
            xla=runtime.uses_xla(settings.xla, plain),
        )
        if resolved is None:
            size = runtime.batch_size(settings.batch_size, plain, settings.checkpoint, spec, cluster, len(data.train))
            scale = BASE_WIDTH / plain.get_layer("pooler").units * adam_scale(size / BASE_BATCH_SIZE)
            resolved = {
                "batch_size": size,
                "learning_rate": settings.learning_rate or BASE_RATE * scale,
                "is_paired": is_paired,
                "lengths": lengths,
                **own.resolved,
            }
        super().__init__(plain, spec, settings, resolved, cluster)
        self._infer = classifier.inference(self.model, dict, bool(spec.xla), cluster)
        self._train, self._held_out = (
            buckets.Buckets(tokenizer, tokens, _numbers(part, names), lengths, resolved["batch_size"], cluster.share)
            for tokens, part in zip(encodings, (data.train, data.held_out), strict=True)
        )
        self.files = {**own.files, wordpiece.FILE: tokenizer.to_json()}
        self.steps_per_epoch = self._train.sampler.batch_count
        self.heaviest_step = self._train.sampler.heaviest(settings.seed, self._train.lengths)
        self.schedule = CosineSchedule(resolved["learning_rate"], settings.epochs * self.steps_per_epoch)
        self.announce(
            f"Fine-tuning {weights} on {len(data.train):,} {'pairs' if is_paired else 'sentences'} of "
            f"{len(names)} classes, {data.describe()}",
            f"{' or '.join(map(str, lengths))} tokens",
        )

    def batches(self, step: int) -> Iterator[buckets.Batch]:
        return self._train.from_step(self.settings.seed, step)

    def evaluate(self) -> dict[str, float]:
        return classifier.score(self._infer, self._held_out.in_order(), self.cluster).metrics()


def evaluate(run: Run, settings: Text, model_path: Path, data: str | None, split: SplitChoice | None) -> Report:
    resolved = run.config().resolved
    found, names = sentences.load(data, study.reading(settings, resolved, data)), resolved["class_names"]
    name, examples = held_out.to_score(run, data, found, split, sentences.digest, "examples")
    texts = [example.texts for example in examples]
    _require_like_training(texts, resolved, str(data))
    batches = _batches(run, texts, _numbers(examples, names))
    return classifier.report(models.of_run(model_path), dict, batches, names, "examples") | {"split": name}


def predict(run: Run, settings: Text, model_path: Path, inputs: Sequence[str]) -> list[dict[str, Any]]:
    resolved, rows = run.config().resolved, []
    for given in inputs:
        rows += (new := sentences.unlabelled(given, study.reading(settings, None)))
        _require_like_training([texts for texts, _ in new if any(texts)], resolved, given)
    places = [at for at, (texts, _) in enumerate(rows) if any(texts)]
    batches = _batches(run, [rows[at][0] for at in places], places)  # each is labelled with its place
    infer, logits = classifier.inference(models.of_run(model_path), dict), dict[int, np.ndarray]()
    for batch, chosen in batches:
        logits.update(zip(chosen.tolist(), infer(batch), strict=False))
    headings, names = ("text", "pair")[: 1 + resolved["is_paired"]], resolved["class_names"]
    splits, predictions = example_lists.splits(run), []
    for at, (texts, others) in enumerate(rows):
        cells, split = dict(zip(headings, (*texts, ""), strict=False)), splits.get(sentences.Example(texts, "").sha256)
        predictions.append(classifier.prediction(cells, logits.get(at), None, names, split, others))
    return predictions


def export(run: Run, model_path: Path, target: Path) -> None:
    """The exported model takes tokens, because TensorFlow has no WordPiece. The tokenizer is written beside it."""
    model, tokenizer, names = models.of_run(model_path), _own_tokenizer(run), run.config().resolved["class_names"]

    def serve(token_ids: Any, segment_ids: Any, padding_mask: Any) -> dict[str, Any]:
        logits = model(dict(zip(wordpiece.INPUTS, (token_ids, segment_ids, padding_mask), strict=True)), training=False)
        return {"label": tf.gather(list(names), tf.argmax(logits, -1)), "probabilities": tf.nn.softmax(logits)}

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, [tf.TensorSpec([None, None], tf.int32, name) for name in wordpiece.INPUTS])
    archive.write_out(str(target), verbose=False)
    (target / "assets.extra").mkdir(exist_ok=True)
    (target / "assets.extra" / wordpiece.FILE).write_text(tokenizer.to_json(), encoding="utf-8")


def _tokenizer(weights: str, length: int | None, model: keras.Model, is_paired: bool) -> zoo.Tokenizer:
    with explained():
        tokenizer = zoo.tokenizer(weights, length)
    if tokenizer.vocabulary_size > (known := model.get_layer("token_embedding").input_dim):
        raise UserError(f"The tokenizer of {weights} has {tokenizer.vocabulary_size:,} tokens, its model {known:,}.")
    if is_paired and model.get_layer("segment_embedding").input_dim < 2:
        raise UserError(f"{weights} has no embedding for a second sentence, so it cannot classify pairs.")
    return tokenizer


def _own_tokenizer(run: Run) -> zoo.Tokenizer:
    if not (path := run.folder / wordpiece.FILE).is_file():
        raise UserError(f"{path} is missing. `zoo train --resume` writes it again.")
    try:
        return zoo.tokenizer(run.folder)
    except ValueError as error:
        raise UserError(f"{error} `zoo train --resume` writes it again.") from error


def _batches(run: Run, texts: Sequence[tuple[str, ...]], numbers: Sequence[int]) -> Iterator[buckets.Batch]:
    tokenizer, resolved = _own_tokenizer(run), run.config().resolved
    lengths, size = [*resolved["lengths"], tokenizer.max_length], min(resolved["batch_size"], _MAX_TEST_BATCH)
    return buckets.Buckets(tokenizer, _encoded(tokenizer, texts), numbers, lengths, size).in_order()


def _encoded(tokenizer: zoo.Tokenizer, texts: Sequence[tuple[str, ...]]) -> list[Any]:
    # A command line, or JSON, can hold halves of characters, which the tokenizer refuses.
    whole = [[part.encode(errors="replace").decode() for part in text] for text in texts]
    encodings = tokenizer.encode(text[0] if len(text) == 1 else text for text in whole)
    if full := sum(len(each) == tokenizer.max_length for each in encodings):
        console.print(f"Note: {full:,} of {len(texts):,} texts reach {tokenizer.max_length} tokens, and are cut there.")
    return encodings


def _require_like_training(texts: Sequence[tuple[str, ...]], resolved: dict[str, Any], source: str) -> None:
    if not texts:
        raise UserError(f"{source} holds no text.")
    if any(len(text) != 1 + resolved["is_paired"] for text in texts):
        kind = "pairs, in two columns or with a tab between" if resolved["is_paired"] else "single sentences"
        raise UserError(f"This run classifies {kind}, and {source!r} holds something else.")


def _numbers(examples: Sequence[sentences.Example], class_names: Sequence[str]) -> list[int]:
    numbers = {name: number for number, name in enumerate(class_names)}
    return [numbers[example.label] for example in examples]
