//! HTTP on one TCP connection.

use alloc::vec::Vec;

use smoltcp::socket::tcp::Socket;

use crate::Response;
use crate::parse::{Parsed, Parser};

#[derive(Default)]
pub(crate) struct Connection {
    parser: Parser,
    output: Vec<u8>,
    sent: usize,
    closing: bool,
    /// Its request is with the handler.
    pub is_handled: bool,
}

impl Connection {
    /// Whether it is between requests, so that closing it loses nothing.
    pub fn is_idle(&self, socket: &Socket<'_>) -> bool {
        self.parser.is_idle()
            && self.output.is_empty()
            && socket.send_queue() + socket.recv_queue() == 0
    }

    pub fn respond(&mut self, Parsed { request, keep_alive }: &Parsed, response: &Response) {
        self.output = response.encode(request.method() != "HEAD", *keep_alive);
        (self.closing, self.is_handled) = (!keep_alive, false);
    }

    /// Does all that can be done without waiting, up to a whole request.
    pub fn advance(&mut self, socket: &mut Socket<'_>) -> Option<Parsed> {
        while socket.may_send() {
            self.sent += socket.send_slice(&self.output[self.sent..]).unwrap_or(0);
            if self.sent < self.output.len() {
                return None;
            }
            (self.output, self.sent) = (Vec::new(), 0);
            if self.closing {
                socket.close();
                return None;
            }
            match self.parser.next() {
                Ok(Some(parsed)) => {
                    self.is_handled = true;
                    return Some(parsed);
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
                Ok(None) if socket.may_recv() => return None,
                Ok(None) => self.closing = true,
            }
        }
        None
    }
}
