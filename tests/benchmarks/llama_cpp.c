// Times llama.cpp's prefill and its greedy decoding after that, with its default settings, and prints JSON.
// Usage: llama_cpp MODEL.gguf THREADS CONTEXT STEPS < text
#include <stdio.h>
#include <stdlib.h>

#include "ggml-cpu.h"
#include "llama.h"

static void quiet(enum ggml_log_level level, const char* text, void* unused) {}

int main(int count, char** arguments) {
    static char text[1 << 20];
    static llama_token ids[sizeof text];
    if (count != 5) return 2;
    const int threads = atoi(arguments[2]), length = atoi(arguments[3]), steps = atoi(arguments[4]);
    llama_log_set(quiet, NULL);
    llama_backend_init();
    struct llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    if (!model) return 1;
    const struct llama_vocab* vocabulary = llama_model_get_vocab(model);
    if (llama_tokenize(vocabulary, text, fread(text, 1, sizeof text, stdin), ids, sizeof text, false, false) < length) return 1;

    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = length + steps;
    settings.n_threads = settings.n_threads_batch = threads;
    struct llama_context* context = llama_init_from_model(model, settings);
    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    llama_attach_threadpool(context, ggml_threadpool_new(&pool), NULL);
    // A first prefill brings the weights' pages in.
    if (llama_decode(context, llama_batch_get_one(ids, length))) return 1;
    llama_memory_clear(llama_get_memory(context), true);

    const int64_t start = llama_time_us();
    if (llama_decode(context, llama_batch_get_one(ids, length))) return 1;
    llama_synchronize(context);
    const int64_t middle = llama_time_us();
    for (int step = 0, size = llama_vocab_n_tokens(vocabulary); step < steps; step++) {
        const float* logits = llama_get_logits_ith(context, -1);
        llama_token best = 0;
        for (int id = 1; id < size; id++) best = logits[id] > logits[best] ? id : best;
        if (llama_decode(context, llama_batch_get_one(&best, 1))) return 1;
    }
    llama_synchronize(context);
    printf("{\"prefill\": %f, \"decode\": %f}\n", 1e6 * length / (middle - start), 1e6 * steps / (llama_time_us() - middle));
}
