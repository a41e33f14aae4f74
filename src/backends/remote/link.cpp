#include "backends/remote/link.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace onefit::remote {

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  const int on = 1;
  setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::open(const std::string& host, const std::string& port, bool listening) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), port.c_str(), &hints, &found);
  require(status == 0, "Cannot find the host ", host, ": ", gai_strerror(status), ".");
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> place(found, freeaddrinfo);
  Socket made(socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const bool opened = (listening ? bind : ::connect)(made.descriptor_, place->ai_addr, place->ai_addrlen) == 0 &&
                      (!listening || ::listen(made.descriptor_, SOMAXCONN) == 0);
  if (!opened) fail(listening ? "Cannot listen on " : "Cannot reach rank 0 at ", host, ": ", std::strerror(errno), ".");
  return made;
}

Socket Socket::listen(const std::string& host) { return open(host, "0", true); }
Socket Socket::connect(const std::string& host, const std::string& port) { return open(host, port, false); }

bool Socket::has_bytes_within(std::chrono::milliseconds patience) const {
  pollfd wanted{descriptor_, POLLIN, 0};
  return poll(&wanted, 1, static_cast<int>(patience.count())) == 1;
}

std::optional<Socket> Socket::accept(std::chrono::milliseconds patience) const {
  const int accepted = has_bytes_within(patience) ? accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC) : -1;
  return accepted >= 0 ? std::optional(Socket(accepted)) : std::nullopt;
}

std::pair<std::string, std::string> Socket::address() const {
  sockaddr_storage place{};
  socklen_t size = sizeof(place);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&place), &size);
  getnameinfo(reinterpret_cast<sockaddr*>(&place), size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), port.data()};
}

bool Socket::read(std::span<std::byte> into, bool wait) const {
  while (!into.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(recv(descriptor_, into.data(), into.size(), wait ? 0 : MSG_DONTWAIT));
    if (count <= 0) return false;
    into = into.subspan(count);
  }
  return true;
}

bool Socket::write(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL));
    if (count < 0) return false;
    bytes = bytes.subspan(count);
  }
  return true;
}

void Socket::hang_up() const { shutdown(descriptor_, SHUT_RDWR); }

Link::Link(Socket socket, std::function<void(Bytes)> on_message, std::function<void()> on_end)
    : socket_(std::move(socket)),
      writer_([this](const std::stop_token& stop) { write(stop); }),
      reader_([this, on_message = std::move(on_message), on_end = std::move(on_end)] {
        read(on_message);
        on_end();
      }) {}

void Link::send(const Bytes& message) {
  const size_t size = message.size();
  const std::span header = std::as_bytes(std::span(&size, 1));
  const std::scoped_lock lock(mutex_);
  outbox_.insert(outbox_.end(), header.begin(), header.end());
  outbox_.insert(outbox_.end(), message.begin(), message.end());
  queued_.notify_one();
}

void Link::write(const std::stop_token& stop) {
  for (Bytes batch; socket_.write(batch);) {
    batch.clear();
    std::unique_lock lock(mutex_);
    if (!queued_.wait(lock, stop, [this] { return !outbox_.empty(); })) return;
    batch.swap(outbox_);
  }
}

void Link::read(const std::function<void(Bytes)>& on_message) const {
  for (size_t size = 0; socket_.read(std::as_writable_bytes(std::span(&size, 1)));) {
    Bytes message(size);
    if (!socket_.read(message)) return;
    on_message(std::move(message));
  }
}

}  // namespace onefit::remote
