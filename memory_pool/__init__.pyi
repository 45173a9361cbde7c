from .pool.model import MemoryModel as MemoryModel
from .workflows.retraining import collect_retraining_evidence as collect_retraining_evidence
from .workflows.study import compute_run_keys as compute_run_keys
from .workflows.study import evict as evict
from .workflows.study import experiment as experiment
from .workflows.study import preview as preview
