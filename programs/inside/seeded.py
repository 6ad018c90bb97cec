"""Seeds a program that has no option for it, so that two of its runs can be compared."""

import os
import random

from after_import import after_import

if "SEEDED" in os.environ:
    random.seed(0)
    after_import("numpy.random")(lambda module: module.seed(0))
    after_import("torch")(lambda module: module.default_generator.manual_seed(0))
