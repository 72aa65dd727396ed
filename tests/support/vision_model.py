"""A tiny model whose template shows images, and for which the simulator takes them."""

import json

from tests.support.tiny_model import write_tiny_model

SHOWN = "<look><image></look>"
# It shows an image only in the messages of ROLES, and as a part of the type KIND.
TEMPLATE = """\
{%- for m in messages %}<|im_start|>{{ m.role }}:
    {%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
        {%- if part.type == "text" %}{{ part.text }}
        {%- elif part.type == KIND and m.role in ROLES %}<look><image></look>{% endif %}
    {%- endfor %}{% endif %}
    {%- for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant:"""


def write_vision_model(folder, roles=("user",), kind="image", template=TEMPLATE):
    template = template.replace("ROLES", json.dumps(roles)).replace("KIND", json.dumps(kind))
    write_tiny_model(folder, template=template, extra_special=["<look>", "<image>", "</look>"])
    config = json.loads((folder / "config.json").read_text())
    config["image_token_id"] = config["vocab_size"] - 2
    (folder / "config.json").write_text(json.dumps(config))
    return folder
