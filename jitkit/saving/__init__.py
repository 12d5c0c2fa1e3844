"""The one path by which a model is saved or converted, and verified."""

from jitkit.saving.pipeline import check_conversion, check_target, save
from jitkit.saving.writing import Saved, SaveOptions

__all__ = ["SaveOptions", "Saved", "check_conversion", "check_target", "save"]
