// Prints the digest of an exported model.
#include <cstdio>

#include <intattn_model.h>

int main(int count, char **arguments) {
    intattn_model *model;
    const intattn_status status = intattn_model_open(count == 2 ? arguments[1] : nullptr, nullptr, &model);
    std::puts(status ? intattn_status_message(status) : intattn_model_describe(model)->digest);
    intattn_model_close(model);
    return status;
}
