"""One graph from a capture in eval mode and one in training mode, branching on `training` where the two differ."""

from difflib import SequenceMatcher
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from jitkit_converters.export import nodes
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import tree_leaves, tree_structure

_FLAGS = {"batch_norm": "training", "dropout": "train", "dropout_": "train", "feature_dropout": "train"}


def follow_flags(graph: Graph) -> None:
    """Make dropout and BatchNorm follow the mode, where no capture tells what else does."""
    with graph.inserting_before(None):
        flag = graph.create_node("get_attr", nodes.TRAINING)
    for node in graph.nodes:
        if keyword := _FLAGS.get(nodes.operator_name(node)):
            node.update_kwarg(keyword, node.kwargs[keyword] or flag)


def merge(evaluating: Graph, training: Graph) -> tuple[Graph, list[Finding]]:
    results, in_training = evaluating.output_node().args[0], training.output_node().args[0]
    if tree_structure(results) == tree_structure(in_training):
        return _merged(evaluating, training), []
    if isinstance(results, Node):
        training.output_node().args = (tree_leaves(in_training)[0],)
        nodes.remove_unused(training)
        evaluating = _merged(evaluating, training)
    else:
        follow_flags(evaluating)
    message = "The model returns other outputs in training mode. The new file always returns those of eval mode."
    return evaluating, [Finding("training_code_lost", message)]


def _merged(evaluating: Graph, training: Graph) -> Graph:
    graph = _Merger().merge(evaluating, training)
    if any(map(nodes.conditions, (*evaluating.nodes, *training.nodes))) and not all(map(_is_defined, graph.nodes)):
        # The modes differ across a branch on values, so each keeps all of its own code.
        return _Merger().merge(evaluating, training, share=False)
    return graph


def _is_defined(node: Node) -> bool:
    """Whether all that `node` reads has been computed wherever it runs."""
    holding = set(nodes.conditions(node))
    reads: list[tuple[Any, set[Any]]] = [(each, holding) for each in node.all_input_nodes]
    if node.target is nodes.choose:
        test, *sides = node.args
        reads = [(test, holding), *((side, holding | {(test, index == 0)}) for index, side in enumerate(sides))]
    reads += [(test, holding) for test, _ in holding]
    return all(set(nodes.conditions(each)) <= known for each, known in reads if isinstance(each, Node))


def _fold(choice: Node) -> None:
    """`dropout(x, p, True) if training else x` is `dropout(x, p, training)`, and `contiguous` may run in both modes."""
    flag, made, x = choice.args
    if isinstance(made, Node) and next(iter(made.kwargs.values()), None) is x:
        mode = {"dropout": {"train": flag}, "contiguous": {}}.get(nodes.operator_name(made))
        if mode is not None:
            choice.target, choice.args, choice.kwargs = made.target, (), {**made.kwargs, **mode}


def _key(node: Node) -> tuple[Any, ...]:
    stored = tuple(each.target for each in node.all_input_nodes if each.op != "call_function")
    return (
        node.target,
        tuple(name for _, name in nodes.frames(node)),
        stored,
        tuple(truth for _, truth in nodes.conditions(node)),
    )


class _Merger:
    def __init__(self) -> None:
        self._graph = Graph()
        self._flag = self._graph.create_node("get_attr", nodes.TRAINING)
        self._copies: dict[Node, Node] = {}
        self._choices: dict[tuple[Node, Node], Node] = {}
        self._position: dict[Node, int] = {}
        self._branch_end: dict[Node, Node] = {}

    def merge(self, evaluating: Graph, training: Graph, share: bool = True) -> Graph:
        shared: dict[tuple[str, Any], Node] = {}
        for node in (*evaluating.nodes, *training.nodes):
            if node.op in ("placeholder", "get_attr"):
                if (node.op, node.target) not in shared:
                    shared[node.op, node.target] = self._graph.node_copy(node)
                self._copies[node] = shared[node.op, node.target]
        ours, theirs = ([node for node in each.nodes if node.op == "call_function"] for each in (evaluating, training))
        keys = [_key(node) for node in ours], [_key(node) for node in theirs]
        # Matching is quadratic in a long graph of few operators, and most graphs need none.
        whole = [("equal" if share else "replace", 0, len(ours), 0, len(theirs))]
        is_plain = keys[0] == keys[1] or not share
        for tag, a, b, c, d in whole if is_plain else SequenceMatcher(None, *keys, False).get_opcodes():
            if tag == "equal":
                for pair in zip(ours[a:b], theirs[c:d], strict=True):
                    self._in_both(*pair)
            else:
                self._in_one(theirs[c:d], ours[a:b])
        self._graph.output(self._either(evaluating.output_node().args[0], training.output_node().args[0], {}))
        for node in self._choices.values():
            _fold(node)
        return self._graph

    def _in_both(self, evaluating: Node, training: Node) -> None:
        meta = self._meta(evaluating)
        if meta["conditions"] != self._meta(training)["conditions"]:
            self._in_one([training], [evaluating])
            return
        args, kwargs = self._either((evaluating.args, evaluating.kwargs), (training.args, training.kwargs), meta)
        self._copies[evaluating] = self._copies[training] = self._add(evaluating.target, args, kwargs, meta)

    def _in_one(self, training: list[Node], evaluating: list[Node]) -> None:
        added = []
        for truth, branch in ((True, training), (False, evaluating)):
            for node in branch:
                meta = self._meta(node)
                args, kwargs = map_arg((node.args, node.kwargs), self._copies.__getitem__)
                inputs = [self._copies[each] for each in node.all_input_nodes]
                # A size costs nothing, and branches far apart may share it.
                if not isinstance(nodes.value(node), torch.SymInt) or any(map(nodes.conditions, inputs)):
                    meta["conditions"] = ((self._flag, truth), *meta["conditions"])
                self._copies[node] = self._add(node.target, args, kwargs, meta)
                added.append(self._copies[node])
        self._branch_end.update(dict.fromkeys(added, added[-1]))

    def _meta(self, node: Node) -> dict[str, Any]:
        return node.meta | {"conditions": tuple((self._copies[each], truth) for each, truth in nodes.conditions(node))}

    def _either(self, evaluating: Any, training: Any, meta: dict[str, Any]) -> Any:
        if isinstance(evaluating, dict):
            return {key: self._either(item, training[key], meta) for key, item in evaluating.items()}
        are_sequences = isinstance(evaluating, tuple | list) and isinstance(training, tuple | list)
        if are_sequences and len(evaluating) == len(training):
            items = [self._either(a, b, meta) for a, b in zip(evaluating, training, strict=True)]
            return items if isinstance(evaluating, list) else tuple(items)
        if_false, if_true = map_arg((evaluating, training), self._copies.__getitem__)
        if if_false is if_true or repr(if_false) == repr(if_true):
            return if_false
        if if_true is True and if_false is False:
            return self._flag
        return self._choice(if_true, if_false, meta)

    def _choice(self, if_true: Any, if_false: Any, meta: dict[str, Any]) -> Node:
        operands = [each for each in (if_true, if_false) if isinstance(each, Node)]
        meta = meta | {"val": nodes.value(operands[0]) if operands else if_true}
        end = self._branch_end.get(max(operands, key=lambda each: self._position.get(each, -1), default=self._flag))
        if end is None or len(operands) < 2 or len(nodes.conditions(end)) > 1:
            return self._add(nodes.choose, (self._flag, if_true, if_false), {}, meta)
        if (if_true, if_false) not in self._choices:
            # Straight after its branch, the choice belongs to the submodule that branches.
            with self._graph.inserting_after(end):
                meta |= {"frames": nodes.frames(end), "conditions": ()}
                self._choices[if_true, if_false] = self._add(nodes.choose, (self._flag, if_true, if_false), {}, meta)
        return self._choices[if_true, if_false]

    def _add(self, target: Any, args: Any, kwargs: Any, meta: dict[str, Any]) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta.update(meta)
        self._position[node] = len(self._position)
        return node
