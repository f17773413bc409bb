"""The meter: what a training step costs, whether recomputation changed it, and the largest batch that fits."""

from zoo.backend import allocator, bytes_of, devices
from zoo.backend.keras_training import why_no_xla
from zoo.memory.batch_size import RESERVE, MaxBatch, find_max_batch
from zoo.memory.child import measure_in_child
from zoo.memory.comparison import Comparison, Row
from zoo.memory.search import WITHIN, largest
from zoo.memory.step import TracedStep
from zoo.memory.trace import trace_step
from zoo.plan.policies import MARGIN
from zoo.step.samples import declared_inputs, inputs_for
from zoo.step.spec import StepSpec
from zoo.views.forecast import Forecast
