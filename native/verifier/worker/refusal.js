// The ways in which a check ends short of "valid".

// `index` is that of the output token at fault, if one is. `difference` holds two texts: `claimed` and `given`.
class Refusal extends Error {
  constructor(verdict, message, { index = null, difference = null } = {}) {
    super(message);
    Object.assign(this, { verdict, index, difference });
  }
}
const invalid = (message, details) => new Refusal("invalid", message, details);
const unchecked = (message, details) => new Refusal("unchecked", message, details);
const outOfMemory = () => unchecked("This page has too little memory for the receipt.");

// A file is of no use in its box, so nothing gets a verdict. `isMisplaced` if it belongs in the other box.
class WrongFile extends Error {
  constructor(message, isMisplaced = false) {
    super(message);
    this.isMisplaced = isMisplaced;
  }
}
const unreadable = ({ name }) =>
  new WrongFile(`${name} cannot be read. It may have changed since you chose it: choose it again.`);
