"""DistilBERT for sentiment, as transformers builds it in TensorFlow, with its published weights."""

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from transformers import DistilBertConfig, TFDistilBertForSequenceClassification
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def build():
    # TensorFlow's from_pretrained raises with current safetensors, so the model is filled by hand.
    model = TFDistilBertForSequenceClassification(DistilBertConfig.from_pretrained(NAME))
    model.build_in_name_scope()
    return load_pytorch_state_dict_in_tf2_model(model, load_file(hf_hub_download(NAME, "model.safetensors")))


def forward(model, tokens, mask):
    return model(input_ids=tokens, attention_mask=mask, training=False).logits
