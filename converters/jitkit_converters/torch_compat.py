"""Every private name of torch that jitkit uses, and every patch of torch. Each has a test that fails if it goes."""

from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_leaves, tree_map, tree_map_only

__all__ = ["tree_flatten", "tree_flatten_with_path", "tree_leaves", "tree_map", "tree_map_only"]
