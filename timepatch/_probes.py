"""Every probe. They start in this order, and stop in the reverse."""

from timepatch._capture.contention.children import ChildProcesses
from timepatch._capture.contention.gil import GilWaits
from timepatch._capture.device.timer import DeviceTimer
from timepatch._capture.device.transfers import Transfers
from timepatch._capture.discovery.discovery import Discovery
from timepatch._capture.discovery.instruments import Instruments
from timepatch._capture.generation.probe import Generation
from timepatch._capture.gradients.probe import Gradients
from timepatch._capture.lines.probe import Lines
from timepatch._capture.loader.fetching import Fetching
from timepatch._capture.loader.iterators import Iterators
from timepatch._capture.loader.loaders import Loaders
from timepatch._capture.loader.padding import Padding
from timepatch._capture.loader.samplers import Samplers
from timepatch._capture.loader.streams import Streams
from timepatch._capture.loader.waits import Waits
from timepatch._capture.machine_rate import MachineRate
from timepatch._capture.memory.layers import LayerMemory
from timepatch._capture.memory.process import ProcessMemory
from timepatch._capture.memory.workers import WorkerMemory
from timepatch._capture.methods.timers import Timers
from timepatch._capture.model.backward import Backward
from timepatch._capture.model.direct_forward import DirectForward
from timepatch._capture.model.forward_hooks import ForwardHooks
from timepatch._capture.model.layers import Layers
from timepatch._capture.model.modes import Modes
from timepatch._capture.model.optimizers import Optimizers
from timepatch._capture.operators.probe import Operators
from timepatch._capture.runtime.checkpoints import Checkpoints
from timepatch._capture.runtime.compilations import Compilations
from timepatch._capture.runtime.compiler import HiddenFrames
from timepatch._capture.runtime.environment import Environment
from timepatch._capture.runtime.exchanges import Exchanges
from timepatch._capture.runtime.exports import Exports
from timepatch._capture.runtime.garbage import GarbageCollection
from timepatch._capture.runtime.overhead import Overhead
from timepatch._capture.runtime.picklers import Picklers
from timepatch._capture.runtime.replaced_timers import ReplacedTimers
from timepatch._capture.runtime.switches import Switches
from timepatch._capture.workers.child import Child
from timepatch._capture.workers.processes import Processes
from timepatch._frameworks.accelerate import Accelerate
from timepatch._frameworks.fastai import Fastai
from timepatch._frameworks.lightning import Lightning
from timepatch._frameworks.transformers import Transformers

PROBES = (
    HiddenFrames,
    Operators,
    Lines,
    Environment,
    ReplacedTimers,
    Processes,
    Child,
    Timers,
    Loaders,
    Fetching,
    Waits,
    Iterators,
    DeviceTimer,
    Transfers,
    Layers,
    ForwardHooks,
    Backward,
    Optimizers,
    Exports,
    Picklers,
    Instruments,
    Discovery,
    Accelerate,
    Fastai,
    Lightning,
    Transformers,
    GarbageCollection,
    Compilations,
    Checkpoints,
    Exchanges,
    Switches,
    Samplers,
    Streams,
    Modes,
    Generation,
    DirectForward,
    ProcessMemory,
    WorkerMemory,
    LayerMemory,
    GilWaits,
    ChildProcesses,
    Padding,
    Gradients,
    MachineRate,
    Overhead,
)
