"""An op's record must agree with the op's signature and with its own rule."""

import collections
import functools
import inspect
import typing

import pytest

import xnpy
from xnpy import Backend, conformance
from xnpy.conformance.case import Buffer, Call
from xnpy.core import hooks
from xnpy.core.definition import layouts_in, signatures
from xnpy.core.kinds import Option
from xnpy.core.rules import OPS
from xnpy.core.signatures import wanted_by

COMPUTING = [name for name, op in OPS.items() if op.writes != 0 and name != "upload"]


@pytest.mark.parametrize("name", OPS)
def test_a_record_names_only_what_exists(name):
    op, parameters = OPS[name], set(inspect.signature(getattr(Backend, name)).parameters)
    for function in filter(None, [op.rule, op.layouts, op.is_declared, *op.options.values()]):
        assert set(wanted_by(function)) <= {"op", "backend", *parameters}
    assert {*op.converts, *op.declared_in} <= parameters
    assert set(op.checks_on_device) <= set(signatures[name].buffers)
    assert {op.hands_to, op.builds_on} <= {None, *OPS}
    assert all(isinstance(getattr(Backend, declared), frozenset) for declared in op.declared_in.values())
    assert (op.rule is None) != (op.guard is None)


@functools.cache
def plain_cases():
    found = collections.defaultdict(list)
    for case in conformance.select_cases():
        if type(case) is Call and not case.raises and all(type(x) is Buffer or x is None for x in case.arguments):
            found[case.op].append(case)
    return found


def calls_seen(name, arguments, keywords):
    seen, device = [], xnpy.backend("numpy")

    def note(call):
        return seen.append(call) if call.writes else call.run()

    hooks.with_hook(note, lambda: getattr(device, name)(*arguments, **keywords))
    return [call for call in seen if call.method.op.name == name]


@pytest.mark.parametrize("name", COMPUTING)
def test_layouts_end_where_the_rule_needs_each_buffer_to(name):
    device, cases, compared = xnpy.backend("numpy"), plain_cases()[name], 0

    def storage_for(x):
        return device.alloc_uninit(x.dtype, count=x.count + 1) if type(x) is Buffer else x

    for case in cases[:: len(cases) // 20 + 1]:
        given = list(map(storage_for, case.arguments)), {key: storage_for(x) for key, x in case.options.items()}
        for call in calls_seen(name, *given):
            operands, count = [*call.arguments, *call.keywords.values()], len(call.arguments)
            placed = layouts_in(call)
            assert [i for i, _ in placed] == [i for i, x in enumerate(operands) if isinstance(x, xnpy.Storage)]

            def with_length(i, length, call=call, operands=operands, count=count):
                cut = [device.slice(x, offset=0, count=length) if j == i else x for j, x in enumerate(operands)]
                return calls_seen(name, cut[:count], dict(zip(call.keywords, cut[count:], strict=True)))

            for i, layout in placed:
                assert with_length(i, layout.stop), case.id
                if not layout.size:
                    continue
                with pytest.raises(xnpy.ArgumentError, match="elements long"):
                    with_length(i, layout.stop - 1)
                compared += 1
    assert compared


def test_a_method_that_was_looked_up_before_its_first_call_has_its_defaults_and_its_rule():
    class Fresh(type(xnpy.backend("numpy"))):
        def apply_causality_mask(self, dst, /, **keywords):
            seen.append(keywords)

    seen, device = [], Fresh()
    mask, dst = device.apply_causality_mask, device.alloc_uninit(xnpy.float32, count=4)
    for _ in range(2):
        mask(dst, batch=1, queries=2, keys=2)
        with pytest.raises(TypeError, match=r"apply_causality_mask\(\) missing .* 'keys'"):
            mask(dst, batch=1, queries=2)
    assert seen == [{"batch": 1, "queries": 2, "keys": 2, "offset": 0}] * 2


def test_the_type_of_options_names_those_of_the_ops():
    assert set(typing.get_args(Option)) == {option for op in OPS.values() for option in op.options}
