/* Continues a prompt of token ids, and prints the reply and then its digest, which is Python's `out.digest`.
 * INTATTN_TIER and INTATTN_THREADS choose as they do for Python. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <intattn_model.h>

#define MAX_DRAFTS 15

static void fail(const char *subject, const char *cause) {
    fprintf(stderr, "intattn-generate: %s: %s\n", subject, cause);
    exit(1);
}

static void check(const char *subject, intattn_status status) {
    if (status) fail(subject, intattn_status_message(status));
}

static uint64_t whole_number(const char *name, const char *text, uint64_t limit) {
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 10);
    if (*text < '0' || *text > '9' || *end || errno || number > limit) fail(name, "not a whole number in range");
    return number;
}

static double temperature(const char *text) {
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !(number >= 0 && number <= 1e6)) fail("TEMPERATURE", "not a number from 0 to 1e6");
    return number;
}

static intattn_model *open_model(const char *path) {
    const char *tier = getenv("INTATTN_TIER"), *threads = getenv("INTATTN_THREADS");
    intattn_model_options options = {.tier = tier && *tier && strcmp(tier, "auto") ? tier : NULL};
    if (threads && *threads) options.threads = (int32_t)whole_number("INTATTN_THREADS", threads, INTATTN_MAX_THREADS);
    intattn_model *model;
    check(path, intattn_model_open(path, &options, &model));
    return model;
}

static void print_token(const intattn_model *model, int32_t token) {
    const char *bytes;
    size_t size;
    check("reply", intattn_token_bytes(model, token, 0, &bytes, &size));
    const int is_terminal = isatty(STDOUT_FILENO); /* which would obey control characters */
    for (const unsigned char *byte = (const unsigned char *)bytes; size; size--, byte++)
        putchar(is_terminal && *byte < ' ' && *byte != '\n' && *byte != '\t' ? '?' : *byte);
    fflush(stdout);
}

/* Guesses that `next` is followed as it was last time: the longer the match before it, the further. */
static int look_up(const intattn_sequence *sequence, int32_t next, int64_t room, int32_t *drafts) {
    const int32_t *text = intattn_sequence_tokens(sequence);
    const int64_t length = intattn_sequence_length(sequence);
    int count = 0;
    for (int64_t at = length - 1; at >= 0 && count < MAX_DRAFTS; at--) {
        if (text[at] != next) continue;
        int matched = 1;
        while (matched < 2 * MAX_DRAFTS && matched <= at && text[at - matched] == text[length - matched]) matched++;
        if (matched / 2 <= count) continue;
        count = matched / 2;
        for (int64_t i = 0, from = at + 1; i < count; i++, from++)
            drafts[i] = from < length ? text[from] : from == length ? next : drafts[from - length - 1];
    }
    return count < room ? count : (int)room;
}

/* Each pass takes the latest token and some drafts. A draft stays only if the sampler picks it, so no result changes.
 */
static void reply(const intattn_model *model, intattn_sequence *sequence, intattn_sampler *sampler, int64_t end) {
    const size_t vocab = (size_t)intattn_model_describe(model)->vocab;
    int32_t fed[1 + MAX_DRAFTS], token, *rows = malloc((1 + MAX_DRAFTS) * vocab * sizeof *rows);
    if (!rows) check("reply", INTATTN_NO_MEMORY);
    const int32_t *logits;
    check("prompt", intattn_sequence_logits(sequence, &logits));
    for (int row = 0, count = 1; !intattn_sampler_finish_reason(sampler);) {
        check("reply", intattn_sampler_next(sampler, logits + row * vocab, NULL, &token));
        if (intattn_sampler_finish_reason(sampler) != INTATTN_FINISHED_BY_STOP) print_token(model, token);
        if (intattn_sampler_finish_reason(sampler) || (++row < count && token == fed[row])) continue;
        const int64_t kept = intattn_sequence_length(sequence) - (count - row);
        check("reply", intattn_sequence_rewind(sequence, kept));
        fed[0] = token;
        count = 1 + look_up(sequence, token, end - kept - 2, fed + 1);
        check("reply", intattn_sequence_feed_all_logits(sequence, fed, count, rows));
        logits = rows;
        row = 0;
    }
    free(rows);
}

static int generate(int count, char **arguments) {
    if (count < 6) {
        fputs("usage: intattn-generate FILE MAX_TOKENS TEMPERATURE SEED TOKEN_ID...\n", stderr);
        return 2;
    }
    const int length = count - 5;
    int32_t *prompt = calloc(length, sizeof *prompt);
    if (!prompt) check("prompt", INTATTN_NO_MEMORY);
    for (int i = 0; i < length; i++) prompt[i] = (int32_t)whole_number("TOKEN_ID", arguments[5 + i], INT32_MAX);

    intattn_model *model = open_model(arguments[1]);
    intattn_settings settings = intattn_default_settings(model);
    settings.max_tokens = (int64_t)whole_number("MAX_TOKENS", arguments[2], INT32_MAX);
    settings.temperature = temperature(arguments[3]);
    settings.seed = whole_number("SEED", arguments[4], UINT64_MAX);

    intattn_sampler *sampler;
    intattn_sequence *sequence;
    check("prompt", intattn_sampler_new(model, &settings, prompt, length, &sampler));
    check("prompt", intattn_sequence_new(model, 0, &sequence));
    check("prompt", intattn_sequence_feed(sequence, prompt, length));
    const int64_t context = intattn_model_describe(model)->context;
    reply(model, sequence, sampler, settings.max_tokens < context - length ? length + settings.max_tokens : context);
    printf("\n%s\n", intattn_sampler_digest(sampler));
    if (fflush(stdout) || ferror(stdout)) fail("standard output", "cannot be written");

    intattn_sampler_free(sampler);
    intattn_sequence_free(sequence);
    intattn_model_close(model);
    free(prompt);
    return 0;
}

#ifdef _WIN32
#include <fcntl.h>
#include <windows.h>

/* Windows has its own encodings for arguments and the console, and would change line ends. */
int main(int count, char **arguments) {
    static char path[4 * 32768];
    wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), &(int){0});
    if (count > 1 && wide && WideCharToMultiByte(CP_UTF8, 0, wide[1], -1, path, sizeof path, NULL, NULL))
        arguments[1] = path;
    SetConsoleOutputCP(CP_UTF8);
    _setmode(STDOUT_FILENO, _O_BINARY);
    return generate(count, arguments);
}
#else
int main(int count, char **arguments) { return generate(count, arguments); }
#endif
