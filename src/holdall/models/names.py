"""The names that Transformers gives to a model's inputs, to its key-value cache and to its tasks."""

TOKENS, MASK, POSITIONS, SEGMENTS = "input_ids", "attention_mask", "position_ids", "token_type_ids"
PIXELS = "pixel_values"
BATCH_COUNT = "num_batches_tracked"  # A batch norm's, and the only weight that is an integer.
PAST, PRESENT = "past_key_values", "present"
# The inputs for the states that some layers keep in place of keys and values. Their outputs have "present" for "past".
STATES = CONV_STATE, RECURRENT_STATE = "past_conv", "past_recurrent"

GENERATION, FILL_MASK, FEATURES = "text-generation", "fill-mask", "feature-extraction"
SEQUENCES, TAGS, ANSWERS = "text-classification", "token-classification", "question-answering"
PICTURES = "image-classification"
