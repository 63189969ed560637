"""Arrow types: what they hold, and which of them are the same thing written another way."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import pyarrow as pa

OBJECTS = pa.opaque(pa.large_binary(), "objects", "evenfeed")
"""In a file's schema, the type of a column whose values come as Python objects."""


class SchemaConflictError(ValueError):
    """No one type holds the values of two others unchanged."""


def is_list(kind: pa.DataType) -> bool:
    """Whether values are lists, in any of Arrow's layouts."""
    lists = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, (*lists, pa.FixedSizeListType)) and not isinstance(kind, pa.MapType)


def is_text(kind: pa.DataType) -> bool:
    """Whether values are strings."""
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    """Whether values are byte strings of any length."""
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_numeric(kind: pa.DataType) -> bool:
    """Whether values are numbers or booleans, or lists or tensors of them."""
    leaf = leaf_type(kind)
    return bool(pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or leaf == pa.bool_())


def leaf_type(kind: pa.DataType) -> pa.DataType:
    """The type of the innermost elements."""
    if isinstance(kind, pa.ExtensionType):
        return leaf_type(kind.storage_type)
    nested = is_list(kind) or isinstance(kind, (pa.DictionaryType, pa.FixedShapeTensorType))
    return leaf_type(kind.value_type) if nested else kind


def struct_fields(fields: Iterable[pa.Field]) -> frozenset[str]:
    """The names of the fields of every struct in these columns, at any depth."""
    names: set[str] = set()
    for field in fields:
        children = [field.type.field(n) for n in range(field.type.num_fields)]
        names |= struct_fields(children)
        if isinstance(field.type, pa.StructType):
            names.update(child.name for child in children)
    return frozenset(names)


def without_views(kind: pa.DataType) -> pa.DataType:
    """The type with string and binary views laid out plainly, which is what `take` needs."""
    if pa.types.is_primitive(kind):  # which is much quicker to tell, and a table may have thousands
        return kind
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return _rewritten(kind, lambda leaf: plain.get(leaf, leaf))


def schema_without_views(fields: Iterable[pa.Field]) -> pa.Schema:
    """A schema of these fields, each `without_views`."""
    return pa.schema(field.with_type(without_views(field.type)) for field in fields)


def with_wide_dictionaries(kind: pa.DataType) -> pa.DataType:
    """The type with dictionary indices that can number the values of many files together."""

    def widen(leaf: pa.DataType) -> pa.DataType:
        narrow = isinstance(leaf, pa.DictionaryType) and leaf.index_type.bit_width < 32
        return pa.dictionary(pa.int32(), leaf.value_type, leaf.ordered) if narrow else leaf

    return _rewritten(kind, widen)


def _rewritten(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    children = [kind.field(i) for i in range(kind.num_fields)]
    fields = [field.with_type(_rewritten(field.type, change)) for field in children]
    if fields == children:
        return kind if children else change(kind)
    if isinstance(kind, pa.StructType):
        return pa.struct(fields)
    if isinstance(kind, pa.MapType):
        return pa.map_(*fields[0].type)
    if isinstance(kind, pa.FixedSizeListType):
        return pa.list_(fields[0], kind.list_size)
    if isinstance(kind, pa.ListType):
        return pa.list_(fields[0])
    return pa.large_list(fields[0]) if is_list(kind) else kind


def common_type(a: pa.DataType, b: pa.DataType, as_floats: bool = False) -> pa.DataType:
    """The type that holds the values of both unchanged.

    With `as_floats`, integers beside floats are floats. A cast then raises for one that is too
    large.

    >>> common_type(pa.list_(pa.int32()), pa.large_list(pa.int64()))
    LargeListType(large_list<item: int64>)
    >>> common_type(pa.int64(), pa.float64())
    Traceback (most recent call last):
    pipeline.data.datatypes.SchemaConflictError: int64 and double
    """
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if pa.types.is_dictionary(a) or pa.types.is_dictionary(b):
        a, b = (t.value_type if pa.types.is_dictionary(t) else t for t in (a, b))
        return common_type(a, b, as_floats)
    if as_floats and _is_integer_and_float(a, b):
        return pa.float64()
    if is_text(a) and is_text(b):
        return pa.large_string()
    if is_bytes(a) and is_bytes(b):
        return pa.large_binary()
    if is_list(a) and is_list(b):
        small = isinstance(a, pa.ListType) and isinstance(b, pa.ListType)
        return (pa.list_ if small else pa.large_list)(
            common_type(a.value_type, b.value_type, as_floats)
        )
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        fields = {field.name: field.type for field in a}
        for field in b:
            fields[field.name] = common_type(
                fields.get(field.name, pa.null()), field.type, as_floats
            )
        return pa.struct(fields)
    families = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_timestamp,
        pa.types.is_duration,
        pa.types.is_map,
    )
    if any(family(a) and family(b) for family in families):
        schemas = [pa.schema({"value": a}), pa.schema({"value": b})]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            pass
    raise SchemaConflictError(f"{a} and {b}")


def _is_integer_and_float(*kinds: pa.DataType) -> bool:
    return any(map(pa.types.is_integer, kinds)) and any(map(pa.types.is_floating, kinds))
