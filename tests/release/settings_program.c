/* Prints the first link under settings made in each way that C offers: `PROGRAM EXPORTED_FILE`. */
#include <stdio.h>
#include <string.h>

#include <intattn_model.h>

static void print_link(const intattn_model *model, const intattn_settings *settings) {
    const int32_t prompt[] = {1, 2};
    intattn_sampler *sampler;
    const intattn_status status = intattn_sampler_new(model, settings, prompt, 2, &sampler);
    puts(status ? intattn_status_message(status) : intattn_sampler_digest(sampler));
    intattn_sampler_free(sampler);
}

int main(int count, char **arguments) {
    intattn_model *model;
    if (count != 2 || intattn_model_open(arguments[1], NULL, &model)) return 1;

    intattn_settings defaults = intattn_default_settings(model), zeroed;
    defaults.stop_token_count = 0;
    print_link(model, &defaults);

    memset(&zeroed, 0, sizeof zeroed);
    zeroed.max_tokens = 256;
    zeroed.top_p = zeroed.repetition_penalty = 1;
    print_link(model, &zeroed);

    print_link(model, &(intattn_settings){.max_tokens = 256, .top_p = 1, .repetition_penalty = 1});
#ifdef NOVEL
    defaults.novel = NOVEL;
    print_link(model, &defaults);
#endif
    intattn_model_close(model);
    return 0;
}
