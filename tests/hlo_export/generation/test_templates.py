import json
import subprocess
import sys

import pytest

from hlo_export import ExportError
from hlo_export.generation import litertlm, rehearsal, templates
from hlo_export.generation.contract import Notes
from tests.harness.language_models import built, tokenizer

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}<assistant>{% endif %}"
# Each is something that MiniJinja lacks, or reads in another way than Jinja2.
SPELLINGS = """
{% set m = messages[0] %}{% set nothing = none %}
{{ nothing is none }} {{ missing is none }} {{ tools is none }} {{ tools is iterable }}
{{ nothing }} {{ 1 < 2 < 3 }} {{ missing|length }}
{{ m.get('name', 'x') }} {{ m.get('name') }} {{ m.role.capitalize() }} {{ m.role.upper() }}
{{ ' '.join(['a', 'b']) }} {{ 'a{}c{x}'.format(1, x='d') }} {{ 'a.split(b) {% generation %}' }}
{{ ' a,b,c '.strip().split(',', 1)[-1].replace(',', ';') }} {{ m.role.startswith(('x', 'us', 'sy')) }}
{{ m.role is sequence }} {{ ''|default('d', true) }} {{ {'a': 1}.values()|sum }}
{{ {'b': [1, {}], 'a': 'é'}|tojson(indent=2, sort_keys=true) }} {{ [1, 2]|tojson(separators=(',', ':')) }}
{{ [{'a': none}, {'a': 1}]|selectattr('a', 'none')|list|length }}
{% for i in range(9) %}
  {% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}
  {% for j in range(3) %}{{ j }}{% break %}{% endfor %}{{ i }}
{% endfor %}
{% generation %}marked{%- endgeneration %}
"""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    file, words = tmp_path_factory.mktemp("runtime") / "stand-in.litertlm", tokenizer()
    litertlm._pack(rehearsal.stand_in(), words, litertlm._metadata(Notes(8, [2], ()), words, "", 1), file)
    return file


def packed(text):
    words = tokenizer()
    words.chat_template = text
    return templates.for_runtime(words, [2])


@pytest.mark.parametrize(
    "text",
    [
        SPELLINGS + TURNS + OPENING,
        TURNS + OPENING + "{% if not add_generation_prompt %}the end{% endif %}",
        TURNS.replace("{{ m.content", "{{ '(last)' if loop.last and m.role == 'assistant' }}{{ m.content")
        + OPENING,
    ],
    ids=["spellings", "closes_a_finished_talk", "marks_the_last_answer"],
)
def test_the_runtime_gives_transformers_prompts(text, stand_in):
    template = packed(text)
    assert len(template.turns) == 6
    rehearsal.require_same_prompts(template, stand_in)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (TURNS + "{{ 'a'.zfill(3) }}", "no method zfill"),
        (TURNS + "{{ ['a'] }}", "LiteRT-LM writes"),
        (TURNS + "{% if %}", "Expected an expression"),
        ("{% for m in messages %}{{ m.content[0].text }}{% endfor %}", "leaves out a message"),
        (
            "{% for m in messages if loop is undefined %}{{ m.content|length }}{% endfor %}" + TURNS,
            "turns before",
        ),
    ],
)
def test_the_rest_is_refused(text, reason, stand_in):
    with pytest.raises(ExportError, match=f"(?s){reason}.*--chat-template"):
        rehearsal.require_same_prompts(packed(text), stand_in)


SECOND_TURN = """
import json, sys, litert_lm as lm
engine = lm.Engine(sys.argv[1], backend=lm.Backend.CPU(thread_count=1), cache_dir=":memory")
with engine.create_conversation(system_message="Be brief.") as chat:
    print(json.dumps([str(chat.send_message(text, max_output_tokens=40)) for text in ("One?", "Two?")]))
"""


def test_a_second_answer_is_transformers(tmp_path):
    """The model can say little else than its stop token, so that answers end by themselves."""
    from tests.hlo_export.generation.test_commands import run

    model, words = built("llama"), tokenizer()
    model.generation_config.suppress_tokens = [0, 1, 3, *range(13, 260)]
    words(["trained on this"], truncation=True, padding="max_length", max_length=4)
    model.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    (tmp_path / "other.jinja").write_text(text := TURNS.replace("\n", "~") + OPENING)
    run(
        "export", tmp_path, "-o", file := tmp_path / "x.litertlm", "--chat-template", tmp_path / "other.jinja"
    )
    talk = [{"role": "system", "content": "Be brief."}]
    for question in ("One?", "Two?"):
        talk.append({"role": "user", "content": question})
        prompt = words.apply_chat_template(
            talk, chat_template=text, add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        new = model.generate(prompt, max_new_tokens=40)[0, prompt.shape[1] :]
        assert len(new) > 1 and new[-1] == 2
        talk.append(
            {"role": "assistant", "content": words.decode(new[:-1], clean_up_tokenization_spaces=False)}
        )
    done = subprocess.run([sys.executable, "-c", SECOND_TURN, file], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert json.loads(done.stdout.splitlines()[-1]) == [talk[2]["content"], talk[4]["content"]]
