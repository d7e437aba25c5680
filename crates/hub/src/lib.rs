//! Finds a model in a folder or on the Hugging Face Hub.
