"""Which pyrte this is, and where."""

import os

VERSION = "0.1.0"
PACKAGE = os.path.dirname(os.path.abspath(__file__))
