//! Tokenizers, chat templates and the windows that a model is run on.
