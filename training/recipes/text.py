"""Fine-tuning BERT to classify sentences, or pairs of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import keras
import tensorflow as tf

import zoo
from training import models
from training.cluster import Cluster
from training.data.splits import Splits
from training.data.text import buckets, sentences
from training.errors import UserError, explained
from training.output import console
from training.recipes.common import classifier, runtime, schedule, scores, study
from training.run import Config
from training.settings import Text
from zoo.pretrained import wordpiece
from zoo.training_step import inferred

WEIGHTS = {
    "bert": "google-bert/bert-base-uncased",
    "bert_tiny": "google/bert_uncased_L-2_H-128_A-2",
    "bert_base": "google-bert/bert-base-uncased",
    "bert_large": "google-bert/bert-large-uncased",
}
BASE_RATE, BASE_WIDTH, BASE_BATCH_SIZE = 3e-5, 768, 32  # a narrower model needs a higher rate

_MAX_TEST_BATCH = 32  # the loaded model has no tiles, so a training batch might not fit


class Trainer(classifier.Trainer):
    smaller_step = "Try --checkpoint memory, or start a run with a smaller --batch-size or --length."

    def __init__(self, config: Config, data: Splits[sentences.Example], cluster: Cluster) -> None:
        settings, resolved = cast(Text, config.settings), config.resolved
        if settings.model not in WEIGHTS:
            raise UserError(f"--model must be one of {', '.join(WEIGHTS)} for text, not {settings.model!r}.")
        weights = settings.weights or WEIGHTS[settings.model]
        names = resolved.get("class_names") or sentences.class_names(data)
        options = {"weights": weights, "classes": len(names), **settings.model_options()}
        plain = models.create_model(settings.model, settings.precision, **options)
        is_paired = len(data.train[0].texts) == 2
        tokenizer = _tokenizer(weights, settings.length, plain, is_paired)
        encodings = [_encoded(tokenizer, [each.texts for each in part]) for part in (data.train, data.held_out)]
        lengths = buckets.lengths_for(max(len(each) for part in encodings for each in part), tokenizer.max_length)
        adamw = runtime.adamw(settings.precision, global_clipnorm=1.0, epsilon=1e-6)  # as BERT was trained
        spec = classifier.step_spec(
            classifier.class_weights(settings.class_weights, data.train, names),
            input_shape=(lengths[-1],),
            optimizer=adamw,
            xla=runtime.uses_xla(settings.xla, plain),
        )
        if not resolved:
            size = runtime.batch_size(settings, plain, spec, cluster, len(data.train))
            scale = BASE_WIDTH / plain.get_layer("pooler").units * schedule.adam_scale(size / BASE_BATCH_SIZE)
            resolved = {"batch_size": size, "learning_rate": settings.learning_rate or BASE_RATE * scale}
            resolved |= {"is_paired": is_paired, "lengths": lengths, "class_names": names}
        super().__init__(plain, spec, config, resolved, cluster)
        size, self.files = resolved["batch_size"], {wordpiece.FILE: tokenizer.to_json()}
        self._train, held_out = (
            buckets.Buckets(tokenizer, tokens, classifier.numbers(part, names), lengths, size, cluster.share)
            for tokens, part in zip(encodings, (data.train, data.held_out), strict=True)
        )
        self.held_out, self.steps_per_epoch = held_out.in_order, self._train.sampler.batch_count
        self.heaviest_step = self._train.sampler.heaviest(settings.seed, self._train.lengths)
        self.schedule = schedule.cosine(resolved["learning_rate"], settings.epochs * self.steps_per_epoch)
        self.announce(
            f"Fine-tuning {weights} on {len(data.train):,} {'pairs' if is_paired else 'sentences'} of "
            f"{len(names)} classes, {data.describe()}",
            f"{' or '.join(map(str, lengths))} tokens",
        )

    def batches(self, step: int) -> Iterator[buckets.Batch]:
        return self._train.from_step(self.settings.seed, step)


def evaluate(config: Config, model_path: Path, examples: list[sentences.Example], split: str) -> scores.Report:
    texts, names = [example.texts for example in examples], config.resolved["class_names"]
    _require_like_training(texts, config.resolved, str(config.settings.data))
    results = _results(model_path, config.resolved, texts, classifier.numbers(examples, names))
    return scores.report(*results, names, "examples", split)


def predict(config: Config, model_path: Path, inputs: Sequence[str]) -> list[dict[str, Any]]:
    resolved, rows = config.resolved, []
    for given in inputs:
        rows += (new := sentences.unlabelled(given, study.reading(config.settings)))
        _require_like_training([texts for texts, _ in new if any(texts)], resolved, given)
    places = [at for at, (texts, _) in enumerate(rows) if any(texts)]
    found, places = _results(model_path, resolved, [rows[at][0] for at in places], places)  # labelled by place
    logits = dict(zip(places, found, strict=True))
    headings, names = ("text", "pair")[: 1 + resolved["is_paired"]], resolved["class_names"]
    splits, predictions = {row.sha256: row.split for row in config.examples}, []
    for at, (texts, others) in enumerate(rows):
        cells, split = dict(zip(headings, (*texts, ""), strict=False)), splits.get(sentences.Example(texts, "").sha256)
        predictions.append(classifier.prediction(cells, logits.get(at), None, names, split, others))
    return predictions


def export(config: Config, model_path: Path, target: Path) -> None:
    """The exported model takes tokens, because TensorFlow has no WordPiece. The tokenizer is written beside it."""
    model, tokenizer = models.of_run(model_path), _own_tokenizer(model_path.parent)

    def serve(token_ids: Any, segment_ids: Any, padding_mask: Any) -> dict[str, Any]:
        logits = inferred(model, dict(zip(wordpiece.INPUTS, (token_ids, segment_ids, padding_mask), strict=True)))
        return classifier.served(logits, config.resolved["class_names"])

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


def _own_tokenizer(run: Path) -> zoo.Tokenizer:
    with explained(f"The run's {wordpiece.FILE} is missing or damaged, and `zoo train --resume` writes it again: "):
        return zoo.tokenizer(run)


def _results(
    model_path: Path, resolved: dict[str, Any], texts: Sequence[tuple[str, ...]], numbers: Any
) -> tuple[Any, Any]:
    tokenizer = _own_tokenizer(model_path.parent)
    lengths, size = [*resolved["lengths"], tokenizer.max_length], min(resolved["batch_size"], _MAX_TEST_BATCH)
    batches = buckets.Buckets(tokenizer, _encoded(tokenizer, texts), numbers, lengths, size).in_order()
    return classifier.results(classifier.of_run(model_path, dict), batches)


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
