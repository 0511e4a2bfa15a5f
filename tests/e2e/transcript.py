"""A model that says what it is told to, with a template that shows all that a chat has."""

from harness import tiny

TEMPLATE = """\
{%- if enable_thinking is defined %}thinks={{ enable_thinking }}|{% endif %}
{%- if reasoning_effort is defined %}effort={{ reasoning_effort }}|{% endif %}
{%- for tool in tools or [] %}{{ tool.function | tojson }}|{% endfor %}
{%- for message in messages %}{{ message.role }}{{ message.tool_call_id }}:
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}|{% endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""
HI = [{"role": "user", "content": "Hi"}]
COUNT = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 9}}}


def written_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class Transcript:
    def __init__(self, router):
        self.router = router

    def will_say(self, text):
        self.router.worker.script = [*text.encode(), tiny.END]

    def prompt(self):
        """That of the last request."""
        return bytes(list(self.router.worker.opens[-1].prompt)).decode()
