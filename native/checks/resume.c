/* usage: resume MODEL OLD_STATE NEW_STATE TOKEN_ID...
 * Restores a state, takes its last token back, feeds the tokens a few layers at a time, and saves it. */
#include <intattn_model.h>

#include "portable.h"

static void check(intattn_status status) { require(!status, intattn_status_message(status)); }

static int read_file(void *file, int64_t offset, void *buffer, size_t count) {
    return fseek(file, (long)offset, SEEK_SET) || fread(buffer, 1, count, file) != count;
}

int main(int count, char **arguments) {
    static char state[1 << 22];
    int32_t tokens[64];
    require(count > 4 && count <= 4 + 64, "usage: resume MODEL OLD_STATE NEW_STATE TOKEN_ID...");
    for (int i = 4; i < count; i++) tokens[i - 4] = atoi(arguments[i]);
    FILE *weights = fopen(arguments[1], "rb"), *old = fopen(arguments[2], "rb"), *new = fopen(arguments[3], "wb");
    require(weights && old && new && !fseek(weights, 0, SEEK_END), "cannot open the files");

    intattn_model *model;
    intattn_sequence *sequence;
    check(
        intattn_model_open_reader(read_file, weights, ftell(weights), &(intattn_model_options){.threads = 3}, &model));
    check(intattn_sequence_restore(model, state, fread(state, 1, sizeof state, old), &sequence));
    check(intattn_sequence_rewind(sequence, intattn_sequence_length(sequence) - 1));
    check(intattn_sequence_begin(sequence, tokens, count - 4));
    for (int done = 0; !done;) check(intattn_sequence_step(sequence, 3, 5, &done));
    check(intattn_sequence_save(sequence, state, sizeof state));
    require(fwrite(state, intattn_sequence_saved_size(sequence), 1, new) && !fclose(new), "cannot write the state");
    intattn_sequence_free(sequence);
    intattn_model_close(model);
    return fclose(weights) || fclose(old);
}
