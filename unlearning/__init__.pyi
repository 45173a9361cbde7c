from .editing import unlearn as unlearn
from .method import Edit as Edit
from .method import Method as Method
from .methods import METHODS as METHODS
from .methods.qrou import QRou as QRou
from .teaching import teach as teach
from .terms import Outputs as Outputs
from .terms import Term as Term
