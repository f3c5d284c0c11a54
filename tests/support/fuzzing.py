"""Single changes to a JSON text."""

import functools
import json
import operator


def changed(text, *path, to):
    root = json.loads(text)
    functools.reduce(operator.getitem, path[:-1], root)[path[-1]] = to
    return json.dumps(root)


def paths(tree, prefix=()):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield (*prefix, key)
        if isinstance(tree[key], dict | list):
            yield from paths(tree[key], (*prefix, key))
