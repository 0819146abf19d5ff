//! HTTP on one TCP connection.

use alloc::vec::Vec;

use smoltcp::socket::tcp::Socket;

use crate::parse::{Parsed, Parser};
use crate::{Request, Response};

#[derive(Default)]
pub(crate) struct Connection {
    parser: Parser,
    output: Vec<u8>,
    sent: usize,
    closing: bool,
}

impl Connection {
    /// Whether it is between requests, so that closing it loses nothing.
    pub fn is_idle(&self, socket: &Socket<'_>) -> bool {
        self.parser.is_idle()
            && self.output.is_empty()
            && socket.send_queue() + socket.recv_queue() == 0
    }

    /// Does all that can be done without waiting.
    pub fn advance(
        &mut self,
        socket: &mut Socket<'_>,
        handler: &mut dyn FnMut(&Request) -> Response,
    ) {
        while socket.may_send() {
            self.sent += socket.send_slice(&self.output[self.sent..]).unwrap_or(0);
            if self.sent < self.output.len() {
                return;
            }
            (self.output, self.sent) = (Vec::new(), 0);
            if self.closing {
                return socket.close();
            }
            match self.parser.next() {
                Ok(Some(Parsed { request, keep_alive })) => {
                    self.output = handler(&request).encode(request.method() != "HEAD", keep_alive);
                    self.closing = !keep_alive;
                }
                Err(status) => {
                    self.output = Response::text("the request is wrong or too large\n")
                        .with_status(status)
                        .encode(true, false);
                    self.closing = true;
                }
                Ok(None) if core::mem::take(&mut self.parser.expects_continue) => {
                    self.output = b"HTTP/1.1 100 Continue\r\n\r\n".into();
                }
                Ok(None) if socket.can_recv() => {
                    let _ = socket
                        .recv(|bytes| (bytes.len(), self.parser.input.extend_from_slice(bytes)));
                }
                Ok(None) if socket.may_recv() => return,
                Ok(None) => self.closing = true,
            }
        }
    }
}
