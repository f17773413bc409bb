"""Exact gradient checkpointing for Keras 3 on TensorFlow or JAX, and architectures that are built for it."""

from zoo import blocks, distribute
from zoo.checkpointing import checkpoint
from zoo.engine.errors import KeptLayerWarning, NotReplayableError
from zoo.engine.layer import Recompute
from zoo.engine.loss import tiled_loss
from zoo.memory.batch_size import max_batch_size
from zoo.memory.profiling import profile
from zoo.memory.verification import verify
from zoo.models.bert import bert, bert_base, bert_large, bert_tiny
from zoo.models.cyclegan.model import CycleGAN
from zoo.models.cyclegan.networks import cyclegan, cyclegan_discriminator, cyclegan_generator
from zoo.models.cyclegan.translation import translate
from zoo.models.densenet import densenet121, densenet169, densenet201, densenet264, densenet_cifar
from zoo.models.registry import create, list_models
from zoo.models.resnet import resnet18, resnet34, resnet50, resnet101, resnet152
from zoo.models.unet import unet
from zoo.pretrained.preprocess import Preprocessing, preprocessing
from zoo.pretrained.wordpiece import Tokenizer, tokenizer
from zoo.step.budget import Budget, BudgetError
from zoo.views.model import stream

__all__ = [
    "Budget",
    "BudgetError",
    "CycleGAN",
    "KeptLayerWarning",
    "NotReplayableError",
    "Preprocessing",
    "Recompute",
    "Tokenizer",
    "bert",
    "bert_base",
    "bert_large",
    "bert_tiny",
    "blocks",
    "checkpoint",
    "create",
    "cyclegan",
    "cyclegan_discriminator",
    "cyclegan_generator",
    "densenet121",
    "densenet169",
    "densenet201",
    "densenet264",
    "densenet_cifar",
    "distribute",
    "list_models",
    "max_batch_size",
    "preprocessing",
    "profile",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "stream",
    "tiled_loss",
    "tokenizer",
    "translate",
    "unet",
    "verify",
]
