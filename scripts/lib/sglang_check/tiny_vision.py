"""Writes a Qwen2.5-VL checkpoint with random weights. It runs in the engine's environment.

python tiny_vision.py FOLDER_WITH_A_TOKENIZER NEW_FOLDER
"""

import sys

import torch
import transformers as hf

_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content or [] %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def main(donor: str, folder: str) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(donor)
    tokenizer.add_tokens(list(_MARKS.values()), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2048,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [8, 12, 12],
        },
    }
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    vision |= {"out_hidden_size": 64, "fullatt_block_indexes": [0]}
    marks = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _MARKS.items()}
    config = hf.Qwen2_5_VLConfig(text_config=text | ends, vision_config=vision, **marks)
    model = hf.Qwen2_5_VLForConditionalGeneration(config)
    torch.manual_seed(0)
    # Larger than the usual weights, so that each pixel and position moves the output.
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    hf.Qwen2_5_VLProcessor(
        image_processor=hf.Qwen2VLImageProcessor(),
        video_processor=hf.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
