"""The same model as transformers builds it in PyTorch. Pass activation="relu" to see a fault named."""

from transformers import DistilBertForSequenceClassification

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def build():
    return DistilBertForSequenceClassification.from_pretrained(NAME, activation="gelu")


def forward(model, tokens, mask):
    return model(input_ids=tokens, attention_mask=mask).logits
