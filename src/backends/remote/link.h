// TCP sockets, and messages over them.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "ops/backend.h"

namespace onefit::remote {

class Socket {
 public:
  /// On a port that the system chooses.
  static Socket listen(const std::string& host);
  static Socket connect(const std::string& host, const std::string& port);

  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&&) = delete;
  ~Socket();

  /// None if nobody came in that time.
  std::optional<Socket> accept(std::chrono::milliseconds patience) const;

  /// The host and port of this end, as numbers.
  std::pair<std::string, std::string> address() const;

  bool has_bytes_within(std::chrono::milliseconds patience) const;

  // False once the connection has ended.
  bool read(std::span<std::byte> into, bool wait = true) const;
  bool write(std::span<const std::byte> bytes) const;

  /// Wakes all that wait on it, at both ends.
  void hang_up() const;

 private:
  explicit Socket(int descriptor);
  static Socket open(const std::string& host, const std::string& port, bool listening);

  int descriptor_;
};

/// Sending never waits, and whatever has gathered goes out in one piece. So no rank can hold up the commands of
/// another, for which it may be waiting in a collective.
class Link {
 public:
  /// The callbacks run on a thread of the link's.
  Link(Socket socket, std::function<void(Bytes)> on_message, std::function<void()> on_end);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { hang_up(); }

  void send(const Bytes& message);
  void hang_up() const { socket_.hang_up(); }

 private:
  void write(const std::stop_token& stop);
  void read(const std::function<void(Bytes)>& on_message) const;

  Socket socket_;
  std::mutex mutex_;
  std::condition_variable_any queued_;
  Bytes outbox_;
  std::jthread writer_, reader_;
};

}  // namespace onefit::remote
