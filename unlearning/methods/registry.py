"""The registry of built-in unlearning methods, presets and suffixes."""

from evals.config.registry import Registry
from unlearning.methods.baselines.ceu import Ceu
from unlearning.methods.baselines.dpo import Dpo
from unlearning.methods.baselines.ga import GradDiff, GradientAscent
from unlearning.methods.baselines.kl import KlToUniform
from unlearning.methods.baselines.npo import Npo, SimNpo
from unlearning.methods.baselines.pdu import Pdu
from unlearning.methods.baselines.repbend import RepBend
from unlearning.methods.baselines.rmu import Rmu
from unlearning.methods.baselines.undial import Undial
from unlearning.methods.baselines.wga import SatImp, Wga
from unlearning.methods.guarded.method import GuardedQRou
from unlearning.methods.method import Method
from unlearning.methods.qrou.method import QRou

_ACTIVE_RETENTION_NAMES = ("ga+ar", "lora-ga+ar", "lora-kl+ar")

METHODS: Registry[Method] = Registry(
    "method",
    Method,
    {
        "qrou-guarded": GuardedQRou,
        "qrou": QRou,
        "ga": GradientAscent,
        "graddiff": GradDiff,
        "npo": Npo,
        "simnpo": SimNpo,
        "dpo": Dpo,
        "rmu": Rmu,
        "repbend": RepBend,
        "undial": Undial,
        "wga": Wga,
        "satimp": SatImp,
        "ceu": Ceu,
        "pdu": Pdu,
        "kl": KlToUniform,
    },
    presets={
        "qrou-paper": "qrou:lr=1e-4:steps=40:broad=false:fine=0",
        "qrou-pti": "qrou:pti=0.02:steps=40",
        "gru": "ga:rule=gru",
        "lora-ga": "ga:scope=lora",
        "lora-kl": "kl:scope=lora",
    },
    suffixes={"ar": "active=80"},
    combinations=_ACTIVE_RETENTION_NAMES,
    sources={"gru": "Wang et al., 2025"}
    | dict.fromkeys(["lora-ga", *_ACTIVE_RETENTION_NAMES], QRou.source),
)
