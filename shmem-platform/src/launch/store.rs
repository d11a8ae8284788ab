//! A client of the `TCPStore` that torchrun's agent serves, in the protocol of PyTorch 2.2 and later.
//!
//! A request is one byte for its kind, and then byte strings, each after its length. Numbers are in the
//! host's byte order.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

const VALIDATE: u8 = 0;
const COMPARE_SET: u8 = 2;
const DELETE_KEY: u8 = 8;
const APPEND: u8 = 9;
const MAGIC: u32 = 0x3c85_f7ce;

/// The server takes no larger value, so a larger reply is another program's.
const LARGEST_VALUE: u64 = 8 << 20;

pub(super) struct Store(TcpStream);

impl Store {
    /// The agent listens before it starts any worker, so there is no reason to try twice.
    pub fn connect(address: impl ToSocketAddrs, timeout: Duration) -> io::Result<Self> {
        let addresses = address.to_socket_addrs()?;
        let mut stream = Err(ErrorKind::AddrNotAvailable.into());
        for address in addresses {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, timeout));
        }
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
        Ok(Self(stream))
    }

    /// Gives the key's value afterwards. An empty `expected` makes a key that is absent. Any other is
    /// given back for such a key, as though it were the value.
    pub fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> io::Result<Vec<u8>> {
        self.send(COMPARE_SET, &[key.as_bytes(), expected, desired])?;
        let length = self.receive_number()?;
        if length > LARGEST_VALUE {
            return Err(self.hang_up(io::Error::other("the reply is not that of a TCPStore")));
        }
        let mut value = vec![0; length as usize];
        self.receive(&mut value).map(|()| value)
    }

    /// The store's own request for this waits for the key, or fails without it.
    pub fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        const NO_VALUE: &[u8] = b"?";
        Ok(Some(self.compare_set(key, NO_VALUE, NO_VALUE)?).filter(|value| value != NO_VALUE))
    }

    pub fn append(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.send(APPEND, &[key.as_bytes(), value])
    }

    pub fn delete(&self, key: &str) -> io::Result<()> {
        self.send(DELETE_KEY, &[key.as_bytes()])?;
        self.receive_number().map(drop)
    }

    fn send(&self, kind: u8, strings: &[&[u8]]) -> io::Result<()> {
        let mut request = vec![kind];
        for string in strings {
            request.extend((string.len() as u64).to_ne_bytes());
            request.extend(*string);
        }
        (&self.0).write_all(&request).map_err(|error| self.hang_up(error))
    }

    fn receive_number(&self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.receive(&mut bytes).map(|()| u64::from_ne_bytes(bytes))
    }

    fn receive(&self, bytes: &mut [u8]) -> io::Result<()> {
        (&self.0).read_exact(bytes).map_err(|error| self.hang_up(error))
    }

    /// After a failure, a late reply would be taken for the next request's.
    fn hang_up(&self, error: io::Error) -> io::Error {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
        match error.kind() {
            ErrorKind::WouldBlock => io::Error::other("it did not reply within SHMEM_TIMEOUT"),
            ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
            _ => error,
        }
    }
}
