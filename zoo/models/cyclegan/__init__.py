"""CycleGAN: its networks, the model that trains them, and the translation of large images."""

from zoo.models.cyclegan.image_pool import ImagePool
from zoo.models.cyclegan.model import LEARNING_RATE, adam, decay
from zoo.models.cyclegan.translation import host_bytes
