"""The classes of results, as pytrees that an exported program can hold."""

import dataclasses
import json
from typing import TypeVar, dataclass_transform

import jax

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def result(cls: type[T]) -> type[T]:
    """Exported programs store the names of the class and its fields, so those never change."""
    cls = jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
    fields = json.dumps(list(vars(cls)["__dataclass_fields__"])).encode()
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"cudnn_jax.{cls.__name__}",
        serialize_auxdata=lambda _: fields,
        deserialize_auxdata=json.loads,
        from_children=lambda names, children: cls(**dict(zip(names, children, strict=True))),
    )
