"""Small templates give what Jinja2 gives in transformers' environment, or fail where it fails."""

import json
import random
import subprocess

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

MESSAGES = [{"role": "user", "content": "Hi"}]
VARIABLES = {
    "s": ' Héllo, wörld 🙂 it\'s "x"\n',
    "odd": "a\x00\x1c\x7f\x85\xa0\xad\u200b\u2028\U000e0001\\\t\r\x08\x0c",
    "xs": [3, 1, 2],
    "d": {"z": 1, "a": [True, None, 2.0], "B": {}, "items": "shadowed"},
    "people": [
        {"n": "bo", "age": 30},
        {"n": "Al", "age": 4, "pet": {"n": "x"}},
        {"n": "al", "age": 4},
    ],
    "floats": [0.1, 1e15, 1e16, 1e-4, 1e-5, -0.0, 1.5e300, 5e-324, 123456.789],
    "big": 2**64 - 1,
}

# Each line is the inside of one {{ }}.
EXPRESSIONS = r"""
1 + 2 * 3, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, true + 1
7.5 // 2, -7.5 % 2, 1e3, 1_000, 0x1F, 0b11, 0o17, 1.5e-7, big + 1, -big, +3, - - 1
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 == true, 'a' < 'b', [1, 2] <= [1, 3], (1,) == [1], 2 >= 2
0 or 'x', 1 and [], not 0, not 1 in xs, 4 not in xs, 'z' in d, 'll' in s, 1 in nothing
'a' if false, 'a' if 0 else 'b' if 0 else 'c', 1 ~ 2 ~ none ~ nothing, 'a' 'b'
'ab' * 3, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,), (), [1, 2,], {'a': {'b': 1}}, {1: 2, 1.0: 3}
'\x41\u00e9\U0001F642\101\q\'', "\"\n\t\\"
[s, odd, "it's", '"', d, floats, none, nothing]
s[1], s[-3], s[2:9], s[::-1], s[-4:], s[:100], s[5:2], s[1:20:3], s[99], (s * 3)[50], s[9:2:-2]
xs[-1], xs[1:], xs[::-1], xs[:-5], xs[5], xs.0, [[1, 2]].0.1, xs['a'], xs[none], (1, 2)[1:]
d.z, d['a'][0], d.missing, d['items'], d.items is callable, {}['items'] is defined, none.x, d.pop
d.get('z'), d.get('q'), d.get('q', 5), d.keys() | list, d.values() | list, d.items() | list
xs.index(2), xs.count(1), xs.copy(), dict(a=1)
dict([(1, 2)], b=3), dict(**d), range(*xs[1:]) | list
range(3) | list, range(5, 0, -2) | list, range(0) | length, range(9)[2:4] | list, 2 in range(3)
s.strip(), s.lstrip(), s.rstrip('\n"x'), s.strip(' Hé'), odd.split(), '\u3000a\x1f'.strip()
s.split(), s.split(','), s.split(none, 1), s.rsplit(none, 1)
s.rsplit('l', 1), ''.split(','), ''.split()
'aaa'.split('aa'), 'aaa'.rsplit('aa'), 'a,b,c'.split(',', maxsplit=1)
odd.splitlines(), 'a\r\nb\n'.splitlines(true)
s.partition('ö'), s.rpartition('l'), s.partition('?'), s.rpartition('?')
s.replace('l', 'LL'), s.replace('l', '', 1)
'aé'.replace('', '-'), ''.replace('', '-'), 1 | replace(1, 2)
s.startswith(' H'), s.endswith(('a', '\n')), s.startswith('é', 2)
'a'.startswith('', 2), s.removeprefix(' H'), s.removesuffix('\n')
s.find('w'), s.rfind('l'), s.find('?'), s.find('l', 4)
s.find('l', -30, 3), s.index('🙂'), s.count('l'), s.count('')
s.upper(), s.lower(), s.title(), s | title, 'éA b'.capitalize()
'Straße ﬁn'.upper(), 'ΟΔΟΣ İ' | lower, 'a-b_c(d' | title
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum()
' \n'.isspace(), 'a1'.islower(), 'A' is upper
'é'.center(4, '*'), 'ab'.center(5), 'é'.ljust(3), 'é'.rjust(3, '.')
'-4'.zfill(4), 'a' | center(4), '-'.join('abc')
'{} {}'.format(1, xs), '{1}{0}{{}}'.format('a', 'b')
'{k!r:>6}|{k:é^4}'.format(k='x'), '{}'.format(none)
'{:05d} {:.2f} {:,} {:x} {:+.1e} {:.0%} {:.2}'.format(-42, 2.675, 1234567, 255, 1234.5, 0.25, 'abc')
'%s %r %d%% %5.1f|%-3s|%03d %X' % ('a', 'a', 2.9, 2.25, 'é', -5, 255)
'%(z)s' % d, '%s' % xs, '%s-%s' | format(1, 2)
d | tojson, s | tojson, odd | tojson, floats | tojson
big | tojson, (1, ()) | tojson, {1: 2, none: true} | tojson
d | tojson(indent=2), d | tojson(indent='\t', sort_keys=true)
d | tojson(separators=(',', ':')), xs | tojson(indent=0)
s | tojson(ensure_ascii=true), odd | tojson(true), '<&>' | tojson
s | length, d | count, nothing | length, s | trim, none | trim
'xax' | trim('x'), xs | string, 'aé' | list, d | list
xs | first, xs | last, s | first, s | last, [] | first
'' | last, d | first, xs | reverse | list, 'aé' | reverse
xs | sort, xs | sort(reverse=true), people | sort(attribute='n')
people | sort(true, attribute='age'), ['b', 'A', 'B'] | sort(case_sensitive=true)
d | dictsort, d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value')
d | items | list, nothing | items | list
xs | min, xs | max, people | max(attribute='age'), [] | max, xs | sum
people | sum('age', 1), ['a', 'A', 1, 1.0] | unique | list
people | map(attribute='n') | join(', '), people | map(attribute='pet', default=0) | list
['a '] | map('replace', 'a', 'b') | list
people | selectattr('pet') | map(attribute='pet.n') | list
people | rejectattr('age', 'lt', 5) | list, none | select | list
xs | select('odd') | list, xs | reject('in', [1, 2]) | list
[0, 1] | select | list, people | join('/', attribute='age'), xs | join
'yes' if [] | select else 'no', xs | select is sequence
xs | select is iterable, xs | batch(2) | list, xs | batch(2, 0) | list
nothing | default('x'), none | default('x'), '' | d('x', true), nothing | default
'12' | int, ' -3 ' | int, '4.7' | int, 'x' | int(5), none | int
-2.9 | int, 'ff' | int(base=16), '1e2' | float, 'x' | float, 2 | float
2.5 | round, 2.675 | round(2), 3 | round, 2.11 | round(1, 'ceil')
2.19 | round(1, 'floor'), -3 | abs, -0.5 | abs
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('>'), '' | indent(first=true)
s | e, '<' + ('<' | safe), ('<' | safe) + '<', '<' ~ ('<' | safe)
'<' | safe | string | trim + '&', '<' | e | e
s is string, d is mapping, d is sequence, s is iterable
1 is iterable, true is number, true is integer, 1.0 is float
none is none, 1 is true, false is false, 1 is boolean
nothing is undefined, nothing is iterable, nothing is sequence
4 is even, 4 is divisibleby 3, 1 is in xs, 1 is not eq(1)
false is sameas false, 0 is sameas false, 2 is ge 2 and 1
nothing == nothing, nothing == none, d == dict(d), d.keys() == dict(d).keys(), namespace(a=1)
"""

STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\nc\n",
    "a  {% if true %}  b  {% endif %}  \n  {{ 1 }}\n\n",
    "a \n {%- if true -%} \n b {{- 1 -}} \n {%+ endif +%}\nc",
    "a\r\n\t{# note #}\r\nb {#- x -#} c\r{#+ y +#}\n",
    "  {% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{ {a} }} %} {{ '}}' }}{{ {'a': {'b': 1}}}}",
    "{% if 0 %}a{% elif none %}b{% elif 1 %}c{% else %}d{% endif %}"
    "{% if 0: %}{% else: %}e{% endif %}",
    "{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first }}"
    "{{ loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for p in people if p.age < 9 %}{{ loop.length, loop.changed(p.age) }}{% endfor %}",
    "{% for x in nothing %}a{% else %}b{% endfor %}"
    "{% for k, (a, b) in [(1, 'xy')] %}{{ b }}{% endfor %}",
    "{% for x in xs %}{% if x == 3 %}{% continue %}{% endif %}"
    "{{ x }}{% break %}{% else %}e{% endfor %}",
    "{% for x in xs %}{% for y in 'ab' %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set a = 1 %}{% for x in xs %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% set n = namespace(go=true) %}{% for x in xs if n.go %}"
    "{{ x }}{% set n.go = 0 %}{% endfor %}",
    "{% set g = xs | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% set a, b = 1, 2 %}{% if a %}{% set c = b %}{% endif %}{{ c }}{% print a %}",
    "{% set a = 'x' + 'y' %}{% set b = a + 'z' %}{{ a }}{{ b }}",
    "{% set a | trim | upper %} x{% set b = 1 %} {% endset %}{{ a }}{{ b }}",
    "{% filter upper | replace('A', '-') %}ab{{ s }}{% endfilter %}",
    "{% with a = 1, xs = xs[0] %}{{ a, xs }}{% endwith %}{{ a }}{{ xs }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a, b, c }}{% endmacro %}"
    "{{ m(1) }}{{ m(1, c=2) | length }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    "{% macro m(a) %}{{ a is defined, x, later }}{% endmacro %}{% set later = 1 %}"
    "{% for x in xs %}{{ m() }}{% endfor %}",
    "{% macro m(a) %}{{ varargs, kwargs }}{% endmacro %}{{ m(1, 2, k=3) }}",
    "{% macro m() %}[{{ caller(1) }}]{% endmacro %}{% call(x) m() %}{{ x, xs }}{% endcall %}",
    "{% generation %}\na{% set b = 1 %}{% endgeneration %}{{ b }}",
    "{% if false %}{{ 1 | no_such_filter }}{% endif %}"
    "{{ tools, documents, add_generation_prompt }}",
]

FAILURES = r"""
{{ nothing.x }}
{{ nothing + 1 }}
{{ nothing() }}
{{ nothing | tojson }}
{{ nothing | int }}
{{ 'a' + 1 }}
{{ 'a' + none }}
{{ xs + (1,) }}
{{ 1 < 'a' }}
{{ 1 // 0 }}
{{ 1 in 'a' }}
{{ 'a' in none }}
{{ [] in d }}
{{ tools[1:] }}
{{ xs[::0] }}
{{ none | length }}
{{ xs | select | length }}
{{ d.keys() | tojson }}
{{ xs | items | list }}
{{ xs.append(1) }}
{{ d.update(a=1) }}
{{ s.split('') }}
{{ s.index('?') }}
{{ '-'.join(xs) }}
{{ '{} {}'.format(1) }}
{{ '%s' % (1, 2) }}
{{ range(100001) | length }}
{{ s | trim(1, 2) }}
{{ 1 | no_such_filter }}
{{ 1 is no_such_test }}
{{ raise_exception('no') }}
{{ 1 + }}
{{ 'a }}
{{ (1 }}
{{ 1 ? 2 }}
{# a
{% raw %}a
{% if 1 %}
{% endif %}
{% break %}
{% do xs %}
{% for x in 1 %}{% endfor %}
{% set a, b = xs %}
{% set d.z = 1 %}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(b=1) }}
{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}
"""


def reference(source):
    prompts, _ = render_jinja_template(
        [MESSAGES], chat_template=source, add_generation_prompt=True, **VARIABLES
    )
    return prompts[0]


@pytest.fixture(scope="module")
def render(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    request = json.dumps({"model": str(folder), "messages": MESSAGES, "arguments": VARIABLES})
    program = build / "testbin" / "render_driver"
    pipe = subprocess.PIPE
    with subprocess.Popen([program], stdin=pipe, stdout=pipe, encoding="utf-8") as driver:

        def run(source):
            (folder / "chat_template.jinja").write_bytes(source.encode())
            print(request, file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        yield run


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@pytest.mark.parametrize(
    "source", ["{{ " + line + " }}" for line in EXPRESSIONS.strip().split("\n")] + STATEMENTS
)
def test_output_equals_jinjas(render, source):
    ours = render(source)
    assert ours.get("text", ours) == reference(source)


@pytest.mark.parametrize("source", FAILURES.strip().split("\n"))
def test_fails_where_jinja_fails(render, source):
    with pytest.raises(Exception):  # noqa: B017 - Jinja lets any Python error through.
        reference(source)
    assert "line 1" in render(source)["error"] or "raise_exception" in source


def test_random_white_space_control(render):
    rng = random.Random(1)
    tags = ["{%<set a = 1>%}", "{#<note>#}", "{{<1>}}", "{%<if 1>%}_{%<endif>%}"]
    choices = {
        "<": [" ", "- ", "+ "],
        ">": [" ", " -"],
        "_": ["", " ", "\n", "\n\t ", " \n\n", "a", "a \n", "\r\n", "\n\u3000"],
    }
    for _ in range(500):
        shape = "_" + "_".join(rng.choices(tags, k=3)) + "_"
        source = "".join(rng.choice(choices.get(c, c)) for c in shape)
        assert render(source)["text"] == reference(source), source
