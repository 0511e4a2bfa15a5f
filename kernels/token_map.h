#pragma once

// How a pass names its tokens. A token that has just been drawn is still on the device when the
// next pass is queued, so that pass names the draw and not the token.

#include "proto/sampling/host_device.h"
#include "proto/sampling/token.h"

namespace tandem {

// Its embedding is zeros.
inline constexpr TokenId kNoToken = -1;

// Stands for the token that wins draw number `draw` of the last Backend::StartLogits.
constexpr TokenId WinnerOf(int draw) { return kNoToken - 1 - draw; }
TANDEM_HOST_DEVICE constexpr bool IsWinner(TokenId token) { return token < kNoToken; }
// The inverse of WinnerOf.
TANDEM_HOST_DEVICE constexpr int DrawOf(TokenId winner) { return kNoToken - 1 - winner; }

// Finds a token's row in an embedding table, which may be one rank's share of the vocabulary.
struct TokenMap {
  // The row, or -1 if a table of `rows` rows does not embed the token.
  TANDEM_HOST_DEVICE int Row(TokenId token, int rows) const {
    if (IsWinner(token)) token = winners[DrawOf(token)];
    const int row = token - first_token;
    return token >= first_embedded && row < rows ? row : -1;
  }

  const TokenId* winners = nullptr;  // In the backend's memory.
  TokenId first_token = 0;           // That of row 0.
  TokenId first_embedded = 0;  // No less than first_token. Another rank embeds those before it.
};

}  // namespace tandem
