// Gated DeltaNet from its definition, token by token and in double precision.
#pragma once

#include <cmath>
#include <numeric>
#include <span>

#include "harness.h"

namespace onefit::test {

/// The op's inputs, or their gradients.
struct DeltaNetTables {
  Table in, filter, a_log, dt_bias, norm;
};

class DeltaNetReference {
 public:
  /// `previous[row]` is the row of the token before it, or -1.
  DeltaNetReference(const DeltaNetTables& x, const DeltaHeads& heads, double epsilon, std::vector<int> previous)
      : x_(x),
        heads_(heads),
        epsilon_(epsilon),
        previous_(std::move(previous)),
        rows_(static_cast<int>(x.in.rows)),
        convolved_(rows_, heads.channels()),
        qkv_(convolved_),
        lengths_(rows_, 2 * heads.key),
        readout_(rows_, heads.value_cols()),
        errors_(readout_),
        out_(readout_) {
    for (int row = 0; row < rows_; ++row) convolve(row);
    for (int head = 0; head < heads.value; ++head) {
      for (int j = 0; j < heads.value_dim; ++j) recur(head, j);
    }
    for (int row = 0; row < rows_; ++row) {
      for (int col = 0; col < heads.value_cols(); ++col) {
        out_(row, col) = readout_(row, col) * inverse_deviation(row, col / heads.value_dim) *
                         x_.norm(0, col % heads.value_dim) * silu(x_.in(row, heads.z_col(0) + col));
      }
    }
  }

  const Table& out() const { return out_; }

  /// Of sum(d_out * out).
  DeltaNetTables gradients(const Table& d_out) {
    const auto zeros = [](const Table& like) { return Table(like.rows, like.cols); };
    DeltaNetTables d{zeros(x_.in), zeros(x_.filter), zeros(x_.a_log), zeros(x_.dt_bias), zeros(x_.norm)};
    Table d_readout = zeros(readout_), d_qkv = zeros(qkv_);
    for (int head = 0; head < heads_.value; ++head) {
      for (int row = 0; row < rows_; ++row) norm_back(d, d_readout, d_out, row, head);
      for (int j = 0; j < heads_.value_dim; ++j) recur_back(d, d_qkv, d_readout, head, j);
    }
    for (int row = 0; row < rows_; ++row) convolve_back(d, d_qkv, row);
    return d;
  }

 private:
  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
  static double silu(double x) { return x * sigmoid(x); }
  static double silu_slope(double x) { return sigmoid(x) + silu(x) * (1 - sigmoid(x)); }
  static double dot(const double* a, const double* b, int size) { return std::inner_product(a, a + size, b, 0.0); }

  double beta(int row, int head) const { return sigmoid(x_.in(row, heads_.b_col(head))); }
  double time_step(int row, int head) const { return x_.in(row, heads_.a_col(head)) + x_.dt_bias(0, head); }
  double log_decay(int row, int head) const {
    return -std::exp(x_.a_log(0, head)) * std::log1p(std::exp(time_step(row, head)));
  }

  double inverse_deviation(int row, int head) {
    const double* readout = &readout_(row, head * heads_.value_dim);
    return 1 / std::sqrt(dot(readout, readout, heads_.value_dim) / heads_.value_dim + epsilon_);
  }

  void convolve(int row) {
    for (int col = 0; col < heads_.channels(); ++col) {
      for (int tap = heads_.taps - 1, seen = row; tap >= 0 && seen >= 0; --tap, seen = previous_[seen])
        convolved_(row, col) += x_.filter(col, tap) * x_.in(seen, col);
      qkv_(row, col) = silu(convolved_(row, col));
    }
    for (int head = 0; head < 2 * heads_.key; ++head) {
      double* vector = &qkv_(row, head * heads_.key_dim);
      lengths_(row, head) = std::sqrt(dot(vector, vector, heads_.key_dim) + 1e-6);
      for (double& value : std::span(vector, heads_.key_dim)) value /= lengths_(row, head);
    }
  }

  /// One column of a head's state after each token, with that before the first in row 0.
  Table recur(int head, int j) {
    const int dim = heads_.key_dim, key_head = head / heads_.group(), col = head * heads_.value_dim + j;
    Table states(rows_ + 1, dim);
    for (int row = 0; row < rows_; ++row) {
      const double *k = &qkv_(row, heads_.k_col(key_head)), decay = std::exp(log_decay(row, head));
      double* state = &states(row + 1, 0);
      for (int i = 0; i < dim; ++i) state[i] = decay * states(previous_[row] + 1, i);
      errors_(row, col) = qkv_(row, heads_.v_col(head) + j) - dot(state, k, dim);
      const double update = beta(row, head) * errors_(row, col);
      for (int i = 0; i < dim; ++i) state[i] += update * k[i];
      readout_(row, col) = dot(state, &qkv_(row, heads_.q_col(key_head)), dim) / std::sqrt(dim);
    }
    return states;
  }

  void norm_back(DeltaNetTables& d, Table& d_readout, const Table& d_out, int row, int head) {
    const int dim = heads_.value_dim, first = head * dim;
    const double scale = inverse_deviation(row, head);
    for (int j = 0; j < dim; ++j) {
      const double z = x_.in(row, heads_.z_col(head) + j), unit = readout_(row, first + j) * scale;
      d.in(row, heads_.z_col(head) + j) = d_out(row, first + j) * unit * x_.norm(0, j) * silu_slope(z);
      d.norm(0, j) += d_out(row, first + j) * unit * silu(z);
      d_readout(row, first + j) = d_out(row, first + j) * x_.norm(0, j) * silu(z) * scale;
    }
    const double along = dot(&d_readout(row, first), &readout_(row, first), dim) * scale * scale / dim;
    for (int j = 0; j < dim; ++j) d_readout(row, first + j) -= along * readout_(row, first + j);
  }

  void recur_back(DeltaNetTables& d, Table& d_qkv, const Table& d_readout, int head, int j) {
    const int dim = heads_.key_dim, col = head * heads_.value_dim + j;
    const int q = heads_.q_col(head / heads_.group()), k = heads_.k_col(head / heads_.group());
    const Table states = recur(head, j);
    Table d_states(rows_ + 1, dim);
    for (int row = rows_ - 1; row >= 0; --row) {
      const double g = log_decay(row, head), decay = std::exp(g), b = beta(row, head);
      const double d_read = d_readout(row, col) / std::sqrt(dim);
      double* d_state = &d_states(row + 1, 0);
      for (int i = 0; i < dim; ++i) {
        d_state[i] += d_read * qkv_(row, q + i);
        d_qkv(row, q + i) += d_read * states(row + 1, i);
      }
      const double d_update = dot(d_state, &qkv_(row, k), dim), d_v = b * d_update;
      double d_g = 0;
      for (int i = 0; i < dim; ++i) {
        const double decayed = decay * states(previous_[row] + 1, i), d_decayed = d_state[i] - d_v * qkv_(row, k + i);
        d_qkv(row, k + i) += d_state[i] * b * errors_(row, col) - d_v * decayed;
        d_g += d_decayed * decayed;
        d_states(previous_[row] + 1, i) += decay * d_decayed;
      }
      const double d_a = -d_g * std::exp(x_.a_log(0, head)) * sigmoid(time_step(row, head));
      d_qkv(row, heads_.v_col(head) + j) = d_v;
      d.in(row, heads_.b_col(head)) += d_update * errors_(row, col) * b * (1 - b);
      d.in(row, heads_.a_col(head)) += d_a;
      d.dt_bias(0, head) += d_a;
      d.a_log(0, head) += d_g * g;
    }
  }

  void convolve_back(DeltaNetTables& d, Table& d_qkv, int row) {
    for (int head = 0; head < 2 * heads_.key; ++head) {
      const int first = head * heads_.key_dim;
      const double along = dot(&d_qkv(row, first), &qkv_(row, first), heads_.key_dim);
      for (int col = first; col < first + heads_.key_dim; ++col)
        d_qkv(row, col) = (d_qkv(row, col) - along * qkv_(row, col)) / lengths_(row, head);
    }
    for (int col = 0; col < heads_.channels(); ++col) {
      const double d_convolved = d_qkv(row, col) * silu_slope(convolved_(row, col));
      for (int tap = heads_.taps - 1, seen = row; tap >= 0 && seen >= 0; --tap, seen = previous_[seen]) {
        d.in(seen, col) += d_convolved * x_.filter(col, tap);
        d.filter(col, tap) += d_convolved * x_.in(seen, col);
      }
    }
  }

  DeltaNetTables x_;
  DeltaHeads heads_;
  double epsilon_;
  std::vector<int> previous_;
  int rows_;
  Table convolved_, qkv_, lengths_, readout_, errors_, out_;
};

}  // namespace onefit::test
