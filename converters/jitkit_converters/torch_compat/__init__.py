"""Every private name of torch that jitkit uses, and every patch of torch. Each has a test that fails if it goes."""

from jitkit_converters.torch_compat.patches import *
from jitkit_converters.torch_compat.private import *
