// What an adapter does to the embedding and the head, beside plain LoRA on the head: LoRA on the embedding, and
// `TrainedRows`. Each function does nothing for a module that has no such part.
//
// The embedding's LoRA is that of a matrix with a row for each token, so B is [tokens, rank] and is looked up. PEFT
// calls its transpose lora_embedding_A, and that of A lora_embedding_B.
#pragma once

#include "nn/module.h"

namespace onefit {

/// out += B[tokens] · A, through the spare columns of `out`.
void add_embedding_lora(Device& device, const Module& table, const Tensor& out, const Tensor& tokens);

/// Adds to the gradients of the embedding's LoRA and trained rows. It overwrites the spare columns of `dy`.
void add_embedding_gradients(Device& device, const Module& table, const Tensor& dy, const Tensor& tokens,
                             int32_t padding_token);

void add_head_row_gradients(Device& device, const Module& head, const Tensor& d_logits, const Tensor& hidden);

/// The masters of the trained rows start as the matrix has them,
void read_trained_rows(Device& device, const Module& module);

/// and go back into it.
void write_trained_rows(Device& device, const Module& module);

/// Cuts the masters into runs of consecutive tokens.
TrainedRows make_trained_rows(const Parameter& masters, const std::vector<int32_t>& tokens);

}  // namespace onefit
