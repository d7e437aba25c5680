// Asks llama.cpp for tokens, or for the logits of sequences of equal length.
// Usage: driver MODEL.gguf < text > int32 ids
//        driver MODEL.gguf LENGTH < int32 ids > float32 logits
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

static void log_errors(enum ggml_log_level level, const char* text, void* unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static int tokenize(const struct llama_model* model) {
    static char text[1 << 22];
    static llama_token ids[sizeof text];
    const int length = fread(text, 1, sizeof text, stdin);
    const int count = llama_tokenize(llama_model_get_vocab(model), text, length, ids, sizeof text, true, true);
    return count < 0 || fwrite(ids, sizeof *ids, count, stdout) != (size_t)count;
}

static int predict(struct llama_model* model, int length) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = length;
    settings.n_threads = settings.n_threads_batch = 1;
    // A 16-bit cache would blur the comparison.
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context* context = llama_init_from_model(model, settings);
    if (!context) return 1;

    struct llama_batch batch = llama_batch_init(length, 0, 1);
    batch.n_tokens = length;
    for (int at = 0; at < length; at++) {
        batch.pos[at] = at;
        batch.n_seq_id[at] = batch.logits[at] = 1;
        batch.seq_id[at][0] = 0;
    }
    const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    while (fread(batch.token, sizeof *batch.token, length, stdin) == (size_t)length) {
        llama_memory_clear(llama_get_memory(context), true);
        if (llama_decode(context, batch)) return 1;
        fwrite(llama_get_logits(context), sizeof(float), vocabulary * length, stdout);
    }
    return 0;
}

int main(int count, char** arguments) {
    if (count < 2) return 2;
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    if (!model) return 1;
    return count == 2 ? tokenize(model) : predict(model, atoi(arguments[2]));
}
