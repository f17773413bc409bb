"""The meter: what a training step costs, whether recomputation changed it, and the largest batch that fits."""

from zoo.backend.tf.allocator import gpu_capacity, on_gpu, set_cap
from zoo.backend.tf.costs import bytes_of
from zoo.backend.tf.programs import OUT_OF_MEMORY
from zoo.memory.batch_size import MaxBatch, find_max_batch
from zoo.memory.child import measure_in_child
from zoo.memory.comparison import Comparison, Row
from zoo.memory.search import largest
from zoo.memory.step import TracedStep
from zoo.memory.trace import trace_step
from zoo.recompute.step_spec.spec import StepSpec
