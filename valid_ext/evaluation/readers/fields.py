"""The names that other projects' files give to each thing in a record, the likeliest first."""

ID = ("question_id", "id")
PHOTO = (
    *("image", "photo", "image_path", "image_name", "image_source", "image_file"),
    *("file_name", "filename", "file", "img", "picture", "path"),
)
PROMPT = ("prompt", "question", "query", "instruction", "input")
# These always hold a reply. `text` may hold the question, and `answer` the truth.
REPLY = (
    *("response", "caption", "prediction", "pred", "output", "reply", "completion"),
    *("generated_text", "model_answer", "model_output", "model_response"),
)
TRUTH = ("label", "truth", "gt", "gt_answer", "gt_ans", "ground_truth", "target", "expected")
CATEGORY = ("category", "task")

KNOWN = frozenset({*ID, *PHOTO, *PROMPT, *REPLY, *TRUTH, *CATEGORY, "image_id", "text", "answer", "type"})
