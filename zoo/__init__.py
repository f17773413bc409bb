from zoo.recompute.layer import Recompute
from zoo.recompute.model import checkpoint
