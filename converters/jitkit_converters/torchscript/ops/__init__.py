"""The operators that torch's schemas do not give: TorchScript's builtins, old meanings, and packed weights."""
