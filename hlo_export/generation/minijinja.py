"""A Jinja2 template, rewritten in the part of the language that LiteRT-LM's MiniJinja reads the same way.

That runtime has no methods of Python's and no `break`, and its `is none` tests for an undefined value. It
also edits a template by regular expressions, inside strings too.
"""

import json
import re
import string
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2.ext
from jinja2 import nodes

_EDITED_BY_RUNTIME = re.compile(r"\.(?=\w+\()|%(?= (end)?generation)|_(?=to_prefill)")
_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<="}
_COMPARISONS |= {"in": "in", "notin": "not in"}
_SAME_FILTERS = """abs batch capitalize dictsort first float indent int join last list lower map max min
    reject rejectattr replace reverse round select selectattr sort sum title trim unique upper""".split()
_SAME_TESTS = """boolean defined divisibleby eq equalto even false float ge greaterthan gt in integer le
    lessthan lower lt mapping ne number odd string true undefined upper""".split()
# By the method's name and the number of its arguments. {0} is the object.
_METHODS = {
    ("get", 1): "{0}[{1}] if {1} in {0} else none",
    ("get", 2): "{0}[{1}] if {1} in {0} else {2}",
    ("items", 0): "{0}|items|list",
    ("keys", 0): "{0}|list",
    ("values", 0): "{0}|items|map('last')|list",
    ("join", 1): "{1}|join({0})",
    ("replace", 2): "{0}|replace({1}, {2})",
    ("strip", 0): "{0}|trim",
    ("strip", 1): "{0}|trim({1})",
    ("split", 0): "{0}|split|list",
    ("split", 1): "{0}|split({1})|list",
    ("split", 2): "{0}|split({1}, {2})|list",
    ("startswith", 1): "{0} is startingwith({1})",
    ("endswith", 1): "{0} is endingwith({1})",
    **{(name, 0): f"{{0}}|{name}" for name in ("lstrip", "rstrip", "upper", "lower", "capitalize", "title")},
    **{(name, 1): f"{{0}}|{name}({{1}})" for name in ("lstrip", "rstrip")},
}
_MACROS = """
{% macro python_str(x) %}
{% if x is true %}True{% elif x is false %}False{% elif x == none %}None{% else %}{{ x }}{% endif %}
{% endmacro %}
{% macro python_json(x, step, separators, is_sorted, margin) %}
{% if x and x is iterable and x is not string %}
{% set inner = margin ~ step %}
{{ "{" if x is mapping else "[" }}
{% for item in (x|sort(case_sensitive=true) if is_sorted and x is mapping else x) %}
{{ inner }}
{% if x is mapping %}{{ item|tojson }}{{ separators[1] }}{% endif %}
{{ python_json(x[item] if x is mapping else item, step, separators, is_sorted, inner) }}
{{ "" if loop.last else separators[0] }}
{% endfor %}
{{ margin }}{{ "}" if x is mapping else "]" }}
{% else %}{{ x|tojson }}{% endif %}
{% endmacro %}
""".replace("\n", "")


class Untranslatable(Exception):
    """The template uses something that the runtime lacks."""

    def __init__(self, what: str, node: nodes.Node) -> None:
        super().__init__(f"LiteRT-LM has no {what}, which line {node.lineno} uses")


class _TrainingMarks(jinja2.ext.Extension):
    """transformers' own tag, which marks the answers and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def translated(template: str) -> str:
    as_transformers = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _TrainingMarks]
    )
    return _MACROS + _block(as_transformers.parse(template).body, 0)


def literal(value: Any) -> str:
    text = "none" if value is None else json.dumps(value, ensure_ascii=False)
    return _EDITED_BY_RUNTIME.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _tag(text: str) -> str:
    return f"{{% {text} %}}"


def _jumps(node: nodes.Node) -> bool:
    """Whether it can leave the round of the loop that it is in."""
    if isinstance(node, nodes.Break | nodes.Continue):
        return True
    return not isinstance(node, nodes.For) and any(map(_jumps, node.iter_child_nodes()))


def _block(body: Sequence[nodes.Node], depth: int) -> str:
    """`depth` counts the loops around it. A jump sets a flag, under which the rest is skipped."""
    text = ""
    for index, node in enumerate(body):
        text += _statement(node, depth)
        if _jumps(node):
            rest = _block(body[index + 1 :], depth)
            return text + _tag(f"if not loop_{depth}.jump") + rest + _tag("endif")
    return text


def _statement(node: Any, depth: int) -> str:
    match node:
        case nodes.Output():
            return "".join(f"{{{{ {_as_text(part)} }}}}" for part in node.nodes)
        case nodes.If():
            text = _tag(f"if {_value(node.test)}") + _block(node.body, depth)
            for branch in node.elif_:
                text += _tag(f"elif {_value(branch.test)}") + _block(branch.body, depth)
            return text + _otherwise(node, depth) + _tag("endif")
        case nodes.For() if not node.recursive:
            return _loop(node, depth + 1)
        case nodes.Break() | nodes.Continue():
            return _tag(f"set loop_{depth}.jump = '{type(node).__name__.lower()}'")
        case nodes.Assign():
            return _tag(f"set {_target(node.target)} = {_value(node.node)}")
        case nodes.AssignBlock() if node.filter is None:
            return _tag(f"set {_target(node.target)}") + _block(node.body, depth) + _tag("endset")
        case nodes.Macro():
            defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={_value(x)}" for x in node.defaults]
            names = ", ".join(name.name + default for name, default in zip(node.args, defaults, strict=True))
            return _tag(f"macro {node.name}({names})") + _block(node.body, depth) + _tag("endmacro")
    raise Untranslatable(f"such {type(node).__name__} statement", node)


def _otherwise(node: Any, depth: int) -> str:
    return _tag("else") + _block(node.else_, depth) if node.else_ else ""


def _loop(node: nodes.For, depth: int) -> str:
    test = f" if {_value(node.test)}" if node.test else ""
    head, body = _tag(f"for {_target(node.target)} in {_value(node.iter)}{test}"), _block(node.body, depth)
    if any(map(_jumps, node.body)):
        head = _tag(f"set loop_{depth} = namespace(jump='')") + head
        start = _tag(f"if loop_{depth}.jump != 'break'") + _tag(f"set loop_{depth}.jump = ''")
        body = start + body + _tag("endif")
    return head + body + _otherwise(node, depth - 1) + _tag("endfor")


def _target(node: Any) -> str:
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    return f"({', '.join(map(_target, node.items))})" if isinstance(node, nodes.Tuple) else node.name


def _as_text(node: Any) -> str:
    """MiniJinja writes none, true and false in lower case."""
    if isinstance(node, nodes.TemplateData):
        return literal(node.data)
    if isinstance(node, nodes.Const):
        return literal(str(node.value))
    return _value(node) if isinstance(node, nodes.Add | nodes.Concat) else f"python_str({_value(node)})"


def _listed(values: Iterable[nodes.Node]) -> str:
    return ", ".join(map(_value, values))


def _arguments(node: Any) -> str:
    parts = [*map(_value, node.args), *(f"{x.key}={_value(x.value)}" for x in node.kwargs)]
    parts += [stars + _value(x) for stars, x in (("*", node.dyn_args), ("**", node.dyn_kwargs)) if x]
    return ", ".join(parts)


def _value(node: Any) -> str:
    """The result needs no more brackets, whatever it becomes a part of."""
    match node:
        case nodes.Const():
            return literal(node.value)
        case nodes.Name():
            return node.name
        case nodes.List() | nodes.Tuple():
            return f"[{_listed(node.items)}]"
        case nodes.Dict():
            return "{ " + ", ".join(f"{_value(x.key)}: {_value(x.value)}" for x in node.items) + " }"
        case nodes.Getattr():
            return f"{_value(node.node)}.{node.attr}"
        case nodes.Getitem():
            return f"{_value(node.node)}[{_value(node.arg)}]"
        case nodes.Slice():
            parts = [node.start, node.stop, *([node.step] if node.step else [])]
            return ":".join(_value(part) if part else "" for part in parts)
        case nodes.Mod(left=nodes.Const(value=str())):
            raise Untranslatable("% for strings", node)
        case nodes.BinExpr():
            return f"({_value(node.left)} {node.operator} {_value(node.right)})"
        case nodes.UnaryExpr():
            return f"({node.operator} {_value(node.node)})"
        case nodes.Concat():
            return f"({' ~ '.join(map(_as_text, node.nodes))})"
        case nodes.CondExpr():
            otherwise = f" else {_value(node.expr2)}" if node.expr2 else ""
            return f"({_value(node.expr1)} if {_value(node.test)}{otherwise})"
        case nodes.Compare():
            pairs = zip([node.expr, *(each.expr for each in node.ops)], node.ops, strict=False)
            tests = (f"{_value(left)} {_COMPARISONS[x.op]} {_value(x.expr)}" for left, x in pairs)
            return f"({' and '.join(tests)})"
        case nodes.Test():
            return f"({_test(node)})"
        case nodes.Filter():
            return f"({_filter(node)})"
        case nodes.Call(node=nodes.Getattr()):
            return f"({_method(node)})"
        case nodes.Call():
            return f"{_value(node.node)}({_arguments(node)})"
    raise Untranslatable(f"{type(node).__name__} expression", node)


def _test(node: nodes.Test) -> str:
    x, arguments = _value(node.node), _arguments(node)
    if node.name == "none":
        return f"{x} == none"
    if node.name in ("iterable", "sequence"):  # in Jinja2, strings and dicts are both, and none is neither
        return f"{x} != none and {x} is iterable"
    if node.name == "sameas":
        return f"{x} is {arguments}" if arguments in ("true", "false") else f"{x} == {arguments}"
    if node.name not in _SAME_TESTS:
        raise Untranslatable(f"test {node.name}", node)
    return f"{x} is {node.name}" + (f"({arguments})" if arguments else "")


def _filter(node: Any) -> str:
    x, name, arguments = _value(node.node), node.name, _arguments(node)
    if name == "safe":
        return x
    if name == "string":
        return _as_text(node.node)
    if name in ("length", "count"):
        return f"{x}|default('')|length"
    if name == "items":
        return f"{x}|default({{ }})|items"
    if name in ("default", "d"):
        default = _value(node.args[0]) if node.args else "''"
        flags = [*node.args[1:], *(each.value for each in node.kwargs)]
        if flags:
            return f"({x} or {default}) if {_value(flags[0])} else {x}|default({default})"
        return f"{x}|default({default})"
    if name == "tojson":
        return _json(node)
    if name not in _SAME_FILTERS:
        raise Untranslatable(f"filter {name}", node)
    if name.startswith(("select", "reject")):
        arguments = re.sub(r'^("[\w.]+", )?"none"$', r'\1"eq", none', arguments)
    return f"{x}|{name}" + (f"({arguments})" if arguments else "")


def _json(node: Any) -> str:
    """The runtime's filter takes no options."""
    x, options = _value(node.node), {each.key: _value(each.value) for each in node.kwargs}
    if node.args or options.pop("ensure_ascii", "false") != "false":
        raise Untranslatable("tojson with these options", node)
    if not options:
        return f"{x}|tojson"
    indent = options.get("indent", "none")
    step, margin, comma = ("''", "''", "', '") if indent == "none" else (f"' ' * {indent}", "'\\n'", "','")
    separators = options.get("separators", f"[{comma}, ': ']")
    return f"python_json({x}, {step}, {separators}, {options.get('sort_keys', 'false')}, {margin})"


def _method(node: Any) -> str:
    owner, name = node.node.node, node.node.attr
    if name == "format" and isinstance(owner, nodes.Const):
        return _formatted(node)
    if name == "cycle":
        return f"{_value(owner)}.cycle({_arguments(node)})"
    if not any(hasattr(kind, name) for kind in (str, list, dict, int, float, jinja2.runtime.LoopContext)):
        return f"raise_exception('nothing in a chat has the method {name}')"
    form = _METHODS.get((name, len(node.args)))
    if form is None or node.kwargs or node.dyn_args or node.dyn_kwargs:
        raise Untranslatable(f"method {name} with these arguments", node)
    if name.endswith("swith") and isinstance(node.args[0], nodes.Tuple):
        return " or ".join(f"({form.format(_value(owner), _value(x))})" for x in node.args[0].items)
    return form.format(_value(owner), *map(_value, node.args))


def _formatted(node: Any) -> str:
    given = {str(index): x for index, x in enumerate(node.args)} | {x.key: x.value for x in node.kwargs}
    parts = ["''"]
    for index, (text, field, spec, conversion) in enumerate(string.Formatter().parse(node.node.node.value)):
        parts.append(literal(text))
        if field is None:
            continue
        if spec or conversion or (field or str(index)) not in given:
            raise Untranslatable("method format with such fields", node)
        parts.append(_as_text(given[field or str(index)]))
    return " ~ ".join(parts)
