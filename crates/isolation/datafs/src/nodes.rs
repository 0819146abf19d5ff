//! The files and directories that the kernel knows, by node id. Each node is mirrored in a slot of
//! the shared memory, so that open files and working directories survive a restart of the file
//! server.

use std::collections::{BTreeMap, HashMap};

use rustix::io::Errno;
use slab::Slab;

use crate::draft::Draft;
use crate::open_file::OpenFile;
use crate::protocol::{Stat, Version};
use crate::wire::{ROOT, Reader, Writer};

const MAX_NODES: usize = 1 << 19;
const SLOT: usize = 1024;
/// The longest name: a person's name of 255 bytes, with every byte escaped.
const MAX_NAME: usize = 765;
/// The shared memory that the nodes need. The first slot holds the number of slots that have been
/// used.
pub(crate) const MEMORY: usize = MAX_NODES * SLOT;
/// A reference count that never reaches zero. Lookup counts are lost in a restart, so inherited
/// nodes get this count and are kept forever.
const PINNED: u64 = u64::MAX / 2;
/// The parent of a node that is no longer in any directory.
const DETACHED: u64 = u64::MAX;

pub(crate) struct Node {
    pub parent: u64,
    pub name: String,
    pub stat: Stat,
    /// The kernel's lookups of this node, plus the number of its children. The node is removed at
    /// zero.
    references: u64,
    pub open: OpenFile,
}

pub(crate) struct Nodes<'a> {
    /// The nodes by id. Id 0 is only a placeholder, because FUSE never uses it.
    table: Slab<Node>,
    children: HashMap<u64, BTreeMap<String, u64>>,
    memory: &'a mut [u8],
}

impl<'a> Nodes<'a> {
    /// Creates the table, and loads any nodes that an earlier file server has left in `memory`.
    pub fn new(memory: &'a mut [u8]) -> Nodes<'a> {
        let used = Reader(memory).u64().unwrap_or(0) as usize;
        let stat = Stat { is_directory: true, ..Stat::default() };
        let fixed = [0, ROOT as usize].map(|id| (id, Node::new(DETACHED, "", stat, PINNED)));
        let inherited = memory.chunks(SLOT).enumerate().take(used).skip(2);
        let inherited =
            inherited.filter_map(|(id, slot)| Some((id, Node::decode(Reader(slot)).ok()?)));
        let table: Slab<Node> = fixed.into_iter().chain(inherited).collect();
        let mut children: HashMap<u64, BTreeMap<String, u64>> = HashMap::new();
        for (id, node) in table.iter().filter(|(_, node)| node.parent != DETACHED) {
            children.entry(node.parent).or_default().insert(node.name.clone(), id as u64);
        }
        Nodes { table, children, memory }
    }

    pub fn get(&mut self, id: u64) -> Result<&mut Node, Errno> {
        self.table.get_mut(id as usize).ok_or(Errno::STALE)
    }

    pub fn child(&self, parent: u64, name: &str) -> Option<u64> {
        self.children.get(&parent)?.get(name).copied()
    }

    pub fn names_in(&self, parent: u64) -> impl Iterator<Item = &str> {
        self.children.get(&parent).into_iter().flat_map(BTreeMap::keys).map(String::as_str)
    }

    /// Wipes the shared memory, so that the next file server knows no node.
    pub fn wipe(self) {
        let used = Reader(self.memory).u64().unwrap_or(0) as usize;
        self.memory.chunks_mut(SLOT).take(used).for_each(|slot| slot.fill(0));
    }

    /// Lists the files in a directory that have been created but not yet saved.
    pub fn unsaved(&self, parent: u64) -> Vec<(String, u64)> {
        let is_new = |id: u64| self.table.get(id as usize).is_some_and(|node| node.open.is_new());
        let children = self.children.get(&parent).into_iter().flatten();
        children.filter(|(_, id)| is_new(**id)).map(|(name, id)| (name.clone(), *id)).collect()
    }

    pub fn path(&self, mut id: u64) -> Result<String, Errno> {
        let mut names = Vec::new();
        while id != ROOT {
            let node = self
                .table
                .get(id as usize)
                .filter(|_| names.len() < self.table.len())
                .ok_or(Errno::STALE)?;
            names.push(&*node.name);
            id = node.parent;
        }
        names.reverse();
        Ok(names.join("/"))
    }

    /// Returns the node's path or, if it has been detached while open, the path that it last had.
    pub fn last_path(&self, id: u64) -> Result<String, Errno> {
        let former = || self.table.get(id as usize)?.open.former_path.clone();
        self.path(id).or_else(|errno| former().ok_or(errno))
    }

    pub fn path_in(&self, parent: u64, name: &str) -> Result<String, Errno> {
        match parent {
            _ if name.len() > MAX_NAME => Err(Errno::NAMETOOLONG),
            ROOT => Ok(name.to_owned()),
            _ => Ok(format!("{}/{name}", self.path(parent)?)),
        }
    }

    /// Counts a lookup that has found `stat`, and returns the node's id. If the file is open and
    /// has changed meanwhile, it gets a new id, so that existing handles keep the version that they
    /// opened.
    pub fn record_lookup(&mut self, parent: u64, name: &str, stat: Stat) -> Result<u64, Errno> {
        let same = |node: &Node| {
            node.stat.is_directory == stat.is_directory
                && (node.stat.version == stat.version || !node.open.is_used())
        };
        let id = match self
            .child(parent, name)
            .filter(|id| self.table.get(*id as usize).is_some_and(same))
        {
            Some(id) => id,
            None if self.table.len() >= MAX_NODES => return Err(Errno::NFILE),
            None => {
                let id = self.table.insert(Node::new(DETACHED, "", stat, 0)) as u64;
                self.attach(id, parent, name).map(|()| id)?
            }
        };
        self.get(id)?.references += 1;
        self.set_stat(id, stat).map(|()| id)
    }

    pub fn set_stat(&mut self, id: u64, stat: Stat) -> Result<(), Errno> {
        self.get(id)?.stat = stat;
        self.save(id);
        Ok(())
    }

    /// Gives a node a name in `parent`, replacing any node that had that name.
    pub fn attach(&mut self, id: u64, parent: u64, name: &str) -> Result<(), Errno> {
        self.get(parent)?.references += 1;
        if let Some(replaced) = self.child(parent, name) {
            self.detach(replaced);
        }
        self.detach(id);
        let node = self.get(id)?;
        node.parent = parent;
        node.name = name.to_owned();
        self.children.entry(parent).or_default().insert(name.to_owned(), id);
        self.save(id);
        Ok(())
    }

    pub fn detach(&mut self, id: u64) {
        if let (Ok(path), Ok(node)) = (self.path(id), self.get(id)) {
            node.open.former_path = node.open.is_used().then_some(path);
        }
        let parent = self.unlink(id);
        self.save(id);
        self.forget(parent, 1);
    }

    pub fn forget(&mut self, mut id: u64, mut count: u64) {
        while let Ok(node) = self.get(id) {
            node.references = node.references.saturating_sub(count);
            if node.references > 0 {
                return;
            }
            let parent = self.unlink(id);
            self.table.remove(id as usize);
            self.children.remove(&id);
            self.save(id);
            id = parent;
            count = 1;
        }
    }

    /// Removes a node from its directory, and returns that directory's id.
    fn unlink(&mut self, id: u64) -> u64 {
        let Some(node) = self.table.get_mut(id as usize) else { return DETACHED };
        if let Some(children) = self.children.get_mut(&node.parent) {
            children.remove(&node.name);
        }
        std::mem::replace(&mut node.parent, DETACHED)
    }

    fn save(&mut self, id: u64) {
        let used = Reader(self.memory).u64().unwrap_or(0).max(id + 1);
        self.memory[..8].copy_from_slice(&used.to_ne_bytes());
        let bytes = self.table.get(id as usize).map_or_else(|| vec![0; 8], Node::encode);
        self.memory[id as usize * SLOT..][..bytes.len()].copy_from_slice(&bytes);
    }
}

impl Node {
    fn new(parent: u64, name: &str, stat: Stat, references: u64) -> Node {
        Node { parent, name: name.to_owned(), stat, references, open: OpenFile::default() }
    }

    fn encode(&self) -> Vec<u8> {
        let Stat { is_directory, writable, is_executable, size, modified, version } = self.stat;
        let fixed = Writer::default()
            .u64s([self.parent, size, modified.cast_unsigned(), version.lineage.cast_unsigned()])
            .bytes(&version.hash);
        fixed
            .bytes(&[is_directory.into(), writable.into(), is_executable.into()])
            .bytes(self.name.as_bytes())
            .bytes(&[0])
            .0
    }

    fn decode(mut slot: Reader<'_>) -> Result<Node, Errno> {
        let parent = Some(slot.u64()?).filter(|parent| *parent != 0).ok_or(Errno::NOENT)?;
        let size = slot.u64()?;
        let modified = slot.u64()?.cast_signed();
        let version = Version { lineage: slot.u64()?.cast_signed(), hash: slot.array()? };
        let [is_directory, writable, is_executable] = slot.array()?.map(|byte| byte != 0);
        Ok(Node::new(
            parent,
            slot.name()?,
            Stat { is_directory, writable, is_executable, size, modified, version },
            PINNED,
        ))
    }

    /// Whether an earlier file server knew the node, so that it may have handles that are not counted.
    pub fn is_inherited(&self) -> bool {
        self.references > PINNED / 2
    }

    /// The node's attributes as the instance sees them, including its unsaved writes.
    pub fn visible_stat(&self) -> Stat {
        Stat {
            size: self.open.draft.as_ref().map_or(self.stat.size, Draft::size),
            is_executable: self.open.attributes.is_executable.unwrap_or(self.stat.is_executable),
            modified: self.open.attributes.modified.unwrap_or(self.stat.modified),
            ..self.stat
        }
    }
}
