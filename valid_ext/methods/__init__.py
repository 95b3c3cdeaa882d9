"""Decoding methods, free of any engine. Each built-in one is a file, with its references beside its rule.

A method that is exported here is built in: it has a name in `parse_method`, and stored files may hold it.
"""

from valid_ext.methods.chain import Chain
from valid_ext.methods.deco import DeCo
from valid_ext.methods.dola import DoLa
from valid_ext.methods.icd import ICD
from valid_ext.methods.m3id import M3ID
from valid_ext.methods.mask import MaskOnly
from valid_ext.methods.method import Method
from valid_ext.methods.reference import Exit, Reference, Tap
from valid_ext.methods.ritual import RITUAL
from valid_ext.methods.storage import load_settings
from valid_ext.methods.syntax import parse_method
from valid_ext.methods.valid import VaLiD
from valid_ext.methods.vcd import VCD
from valid_ext.methods.verify import Verify

__all__ = [
    "ICD",
    "M3ID",
    "RITUAL",
    "VCD",
    "Chain",
    "DeCo",
    "DoLa",
    "Exit",
    "MaskOnly",
    "Method",
    "Reference",
    "Tap",
    "VaLiD",
    "Verify",
    "load_settings",
    "parse_method",
]
