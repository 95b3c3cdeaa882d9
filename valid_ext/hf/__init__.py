"""The transformers engine.

generation -> adapter (to stock `generate`) -> streams -> prompt_builder (the vision pass) -> vision
                                                       -> batch -> runner (the language model), caches
"""
