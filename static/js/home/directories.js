// Packs a directory into one tar file, because a form carries no modification times and has a file count limit.

const BLOCK_SIZE = 512;
const encoder = new TextEncoder();

/** @param {string} name @param {number} size @param {string} type */
function createTarHeader(name, size, type) {
  const block = new Uint8Array(BLOCK_SIZE);
  /** @param {number} offset @param {string} text */
  const writeField = (offset, text) => encoder.encodeInto(text, block.subarray(offset));
  writeField(0, name);
  writeField(100, "0000644");
  writeField(124, size.toString(8).padStart(11, "0"));
  writeField(148, `        ${type}`);
  writeField(257, "ustar  ");
  writeField(
    148,
    `${block
      .reduce((sum, byte) => sum + byte)
      .toString(8)
      .padStart(6, "0")}\0`,
  );
  return block;
}

/** @param {Blob} content @param {string} type */
const createTarEntry = (content, type) => [
  createTarHeader("-", content.size, type),
  content,
  new Uint8Array(-content.size & (BLOCK_SIZE - 1)),
];

/** Return a PAX record, whose length prefix counts its own digits. @param {string} key @param {string} value */
function formatPaxRecord(key, value) {
  const record = ` ${key}=${value}\n`;
  const size = encoder.encode(record).length;
  return `${size + String(size + String(size).length).length}${record}`;
}

/**
 * Return a tar file of `files`, with each path and modification time in a PAX header. No file is read until the upload.
 * @param {string} name
 * @param {[string, File][]} files
 */
export function createTarArchive(name, files) {
  const parts = files.flatMap(([path, file]) => {
    const records = [formatPaxRecord("path", path), formatPaxRecord("mtime", (file.lastModified / 1000).toFixed(3))];
    return [...createTarEntry(new Blob(records), "x"), ...createTarEntry(file, "0")];
  });
  return new File([...parts, new Uint8Array(2 * BLOCK_SIZE)], `${name}.tar`);
}

/** @param {FileSystemEntry} entry @returns {Promise<[string, File][]>} */
async function listFilesRecursively(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) =>
      /** @type {FileSystemFileEntry} */ (entry).file(resolve, reject),
    );
    return [[entry.fullPath.slice(1), file]];
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  const files = [];
  for (;;) {
    /** @type {FileSystemEntry[]} */
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return files;
    files.push(...(await Promise.all(batch.map(listFilesRecursively))).flat());
  }
}

/** Return the files of `transfer`, with each directory packed into a tar file. @param {DataTransfer} transfer */
export async function readDroppedFiles(transfer) {
  const files = [...transfer.items].map(async (item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? createTarArchive(entry.name, await listFilesRecursively(entry)) : item.getAsFile();
  });
  return (await Promise.all(files)).filter((file) => file !== null);
}
